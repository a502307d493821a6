"""What `bench --part lora` found. The field names are those of its JSON."""

from __future__ import annotations

from msgspec import Struct

from verl_sglang_fast.cli.bench.results import seconds_text, size_text
from verl_sglang_fast.cli.text_table import text_table


class AdapterResults(Struct):
    device: str
    model: str
    rank: int
    tensors: int
    nbytes: int
    by_handles_s: float
    ours_s: float
    exact: bool
    """The engine's pool held the same bits after both, and others with the adapter before."""

    def wrong(self) -> list[str]:
        return [] if self.exact else ["our adapter"]

    def as_text(self) -> str:
        rows = [
            ["SGLang's request by handles", seconds_text(self.by_handles_s)],
            ["sglang_fast", seconds_text(self.ours_s)],
            ["SGLang's / ours", f"{self.by_handles_s / self.ours_s:.2f}x"],
        ]
        adapter = f"an adapter of rank {self.rank}: {self.tensors:,} tensors, {size_text(self.nbytes)}"
        return f"{self.model} on {self.device}, {adapter}\n\n{text_table(rows)}"
