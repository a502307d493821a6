"""Trainer ranks with no engine."""

import tempfile
from contextlib import ExitStack, contextmanager

from harness.processes import Remote


@contextmanager
def trainer_ranks(folder, count, train):
    with ExitStack() as stack:
        store, ranks = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store", []
        for rank in range(count):
            env = {"RANK": str(rank), "WORLD_SIZE": str(count), "RAY_LOCAL_WORLD_SIZE": str(count)}
            ranks.append(
                Remote("cpu", f"harness.{train.kind}Rank", "cpu", folder, train, rank, count, store, [], env=env)
            )
            stack.callback(ranks[-1].stop)
        for remote in ranks:
            remote.result()
        yield ranks
