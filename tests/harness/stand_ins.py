"""Compare the stand-ins for Transformer Engine's layers with the real ones."""

import tempfile
from contextlib import ExitStack

from harness.processes import Remote, call_all


def differences(folder, ranks, train):
    """Between the parameters of two trainers with this layout, one on each kind of layer."""
    found = []
    ours, real = (_parameter_tables(kind, folder, ranks, train) for kind in ("family_ranks", "real_te"))
    for our_table, real_table in zip(ours, real, strict=True):
        assert real_table and our_table.keys() == real_table.keys(), our_table.keys() ^ real_table.keys()
        for our_name, name in zip(our_table, real_table, strict=True):
            if our_name != name:
                found.append(f"{our_name} has the place of {name}")
        for name, facts in real_table.items():
            for fact, value in facts.items():
                if our_table[name][fact] != value:
                    found.append(f"{name}: {fact} is {our_table[name][fact]}, and really {value}")
    return sorted(set(found))


def _parameter_tables(module, folder, ranks, train):
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        trainers = []
        for rank in range(ranks):
            arguments = "cpu", folder, train, rank, ranks, f"{scratch}/store", []
            env = {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
            trainers.append(Remote("cpu", f"harness.{module}.MegatronRank", *arguments, env=env))
            stack.callback(trainers[-1].stop)
        for trainer in trainers:
            trainer.result()
        return call_all(trainers, "parameter_table")
