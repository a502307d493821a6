"""Time one offloaded rank's rounds from `fetch_rounds`, with no network and no engine. It is run as a module."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from verl_sglang_fast.cli.bench.arena import timed
from verl_sglang_fast.cli.bench.results import FetchResults, FetchSpeed
from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import SOURCE, reach, source_bytes
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.direct.exchange import Exchange
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound
from verl_sglang_fast.transport.exchange_group import Splits
from verl_sglang_fast.transport.host_fetch import HostLayout

_RUNS = 21


class _Outbox:
    """Stands in for the other ranks and the engine. It can keep a copy of all that is sent."""

    slots = [torch.empty(0)]

    def __init__(self) -> None:
        self.sent: list[Tensor] | None = None

    @contextmanager
    def carrying(self, outgoing: Tensor, sent: Splits, incoming: Tensor, received: Splits) -> Iterator[None]:
        if self.sent is not None:
            self.sent.append(outgoing[: sent.total].clone())
        yield

    def acquire(self) -> int:
        return 0

    def submit(self, *args: Any) -> None:
        pass


def time_rounds(rounds: list[ExchangeRound], device: torch.device) -> FetchSpeed:
    table = np.concatenate([step.fetch for step in rounds])
    sizes = (-(-reach(table, SOURCE) // 128) * 128).tolist()
    on_device = torch.empty(sum(sizes), dtype=torch.uint8, device=device).random_(1, 256)
    host = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda").copy_(on_device)
    pointers = PointerTable.of(host.split(sizes), device)
    layout = HostLayout.of(pointers.addresses, np.full(len(sizes), host.data_ptr()))
    sources: Any = SimpleNamespace(pointers=pointers, layout=layout)

    outbox: Any = _Outbox()
    exchange = Exchange(rounds, True, Options().bucket_bytes, device)
    outbox.sent = []
    exchange.run(outbox, sources, outbox)
    exact = _sent_right(outbox.sent, rounds, PointerTable.of(on_device.split(sizes), device))
    outbox.sent = None

    nbytes = int(source_bytes(table).sum())
    fetches = []
    copies = []
    for _ in range(_RUNS):
        fetches.append(timed(lambda: exchange.run(outbox, sources, outbox), device))
        copies.append(timed(lambda: on_device[:nbytes].copy_(host[:nbytes], non_blocking=True), device))
    return FetchSpeed(len(rounds), nbytes, median(fetches), median(copies), exact)


def _sent_right(sent: list[Tensor], rounds: list[ExchangeRound], sources: PointerTable) -> bool:
    """Against the kernel alone, reading a copy on the device. No source byte is zero, so zeros mark the padding."""
    for found, step in zip(sent, rounds, strict=True):
        device = found.device
        inbox = torch.zeros(step.fetched, dtype=torch.uint8, device=device)
        expected = torch.zeros_like(found)
        Copier(step.fetch, device).run(sources, PointerTable.of([inbox], device))
        Copier(step.fan_out, device).run(PointerTable.of([inbox], device), PointerTable.of([expected], device))
        if not torch.equal(found[expected != 0], expected[expected != 0]):
            return False
    return True


if __name__ == "__main__":
    found = {}
    for name, job_rounds in pickle.loads(Path("rounds.pickle").read_bytes()).items():
        report_progress(f"{name}: timing the fetch")
        found[name] = time_rounds(job_rounds, torch.device("cuda:0"))
    Path("results.json").write_bytes(msgspec.json.encode(FetchResults(torch.cuda.get_device_name(), found)))
