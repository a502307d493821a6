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


class DeltaSize(Struct):
    changed: float
    nbytes: int


class AsyncResults(Struct):
    device: str
    model: str
    requests: int
    tokens: int
    gap_s: dict[str, float]
    """A request's longest gap between two tokens: the median over requests, and then over runs."""
    gap_runs_s: dict[str, list[float]]
    whole_bytes: int
    deltas: list[DeltaSize]
    offloaded: bool
    finding_s: float
    """The trainer's time for one delta, without the network."""
    one_pass_s: float
    exact: bool
    """After all deltas, a whole sync changed nothing in the engine."""

    def wrong(self) -> list[str]:
        return [] if self.exact else ["deltas"]

    def as_text(self) -> str:
        gaps = [["", "longest gap", "above no sync"]]
        for key, name in _NAMES.items():
            above = self.gap_s[key] - self.gap_s["no_sync"]
            gaps.append([name, seconds_text(self.gap_s[key]), seconds_text(above) if above > 0 else "-"])
        sizes = [["changed", "bytes", "of a whole sync"]]
        for delta in self.deltas:
            sizes.append([f"{delta.changed:.2%}", f"{delta.nbytes:,}", f"{delta.nbytes / self.whole_bytes:.2%}"])
        trainer = "offloaded" if self.offloaded else "resident"
        return "\n\n".join(
            [
                f"{self.model} on {self.device}, with {self.requests} requests of {self.tokens:,} tokens. Medians.",
                text_table(gaps),
                text_table(sizes),
                f"The {trainer} trainer finds a delta in {seconds_text(self.finding_s)}: "
                f"{self.finding_s / self.one_pass_s:.2f}x one pass over its copy on the host (computed).",
            ]
        )
