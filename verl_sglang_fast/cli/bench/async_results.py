"""What `bench --part async` found. The field names are those of its JSON."""

from __future__ import annotations

from msgspec import Struct

from verl_sglang_fast.cli.bench.results import seconds_text
from verl_sglang_fast.cli.text_table import text_table

_NAMES = {
    "no_sync": "no sync",
    "verl": "verl's way, with no transfer",
    "restart": "in_flight=restart",
    "continue": "in_flight=continue",
}


class Delta(Struct):
    changed: float
    nbytes: int
    waiting_s: float
    """The driver's whole update, without the network and `offload_s`."""
    pause_s: float
    """`sglang_fast/pause_s` of an idle engine."""
    offloaded: bool
    offload_s: float
    """Of parameters that have stayed for the sync. Without a sync, they would have left after training."""


class AsyncResults(Struct):
    device: str
    model: str
    requests: int
    tokens: int
    gap_s: dict[str, float]
    """A request's longest gap between two tokens: the median over requests, and then over runs."""
    gap_runs_s: dict[str, list[float]]
    whole_bytes: int
    deltas: list[Delta]
    one_pass_s: float
    """Of the trainer's bytes, from the host to the device."""
    exact: bool
    """After all deltas, a whole sync changed nothing in the engine."""

    def wrong(self) -> list[str]:
        return [] if self.exact else ["deltas"]

    def as_text(self) -> str:
        gaps = [["", "longest gap", "above no sync"]]
        for key, name in _NAMES.items():
            above = self.gap_s[key] - self.gap_s["no_sync"]
            gaps.append([name, seconds_text(self.gap_s[key]), seconds_text(above) if above > 0 else "-"])
        sizes = [["trainer", "changed", "bytes", "of a whole sync", "pause", "it waits", "passes", "its offload"]]
        for delta in self.deltas:
            size = f"{delta.changed:.2%}", f"{delta.nbytes:,}", f"{delta.nbytes / self.whole_bytes:.2%}"
            times = seconds_text(delta.pause_s), seconds_text(delta.waiting_s)
            trainer = "offloaded" if delta.offloaded else "resident"
            offload = seconds_text(delta.offload_s) if delta.offloaded else "-"
            sizes.append([trainer, *size, *times, f"{delta.waiting_s / self.one_pass_s:.2f}", offload])
        return "\n\n".join(
            [
                f"{self.model} on {self.device}, with {self.requests} requests of {self.tokens:,} tokens. Medians.",
                text_table(gaps),
                text_table(sizes),
                "The trainer's wait leaves out the network and its offload. One pass of its bytes from the host "
                f"takes {seconds_text(self.one_pass_s)} (computed).",
            ]
        )
