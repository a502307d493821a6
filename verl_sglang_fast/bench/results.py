"""What the benchmark found. The field names are those of `bench --json`."""

from __future__ import annotations

from msgspec import Struct

from verl_sglang_fast.text_table import text_table

PROGRESS_MARK = "bench: "
"""Starts the lines of the log that the user sees as progress."""


class Contender(Struct):
    """Times are medians. None means not measured."""

    sync_s: float
    exact: bool
    """After every timed sync and switch, the engine's bits equalled those of one `load_weights` call."""
    scaled: bool = False
    """`sync_s` is a sample's time, scaled up to all tensors."""
    bucket_mb: float | None = None
    switch_s: float | None = None
    first_sync_s: float | None = None
    extra_gpu_bytes: int | None = None
    gpu_bytes_left: int | None = None
    extra_host_bytes: int | None = None
    sync_runs_s: list[float] = []
    switch_runs_s: list[float] = []


class Results(Struct):
    model: str
    device: str
    versions: dict[str, str]
    tensors: int
    model_bytes: int
    largest_tensor_bytes: int
    export_alone_s: float
    load_weights_alone_s: float
    contenders: dict[str, Contender]


def as_text(results: Results) -> str:
    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value * 1000:,.1f} ms" if value < 1 else f"{value:,.2f} s"

    def size(value: int | None) -> str:
        return "-" if value is None else f"{value / 2**20:,.0f} MiB"

    rows = [["", "sync", "whole switch", "first sync", "extra GPU", "left on GPU", "extra host", "result"]]
    for name, found in results.contenders.items():
        rows.append(
            [
                name + (" (scaled)" if found.scaled else ""),
                *map(seconds, (found.sync_s, found.switch_s, found.first_sync_s)),
                *map(size, (found.extra_gpu_bytes, found.gpu_bytes_left, found.extra_host_bytes)),
                "exact" if found.exact else "WRONG",
            ]
        )
    stock, stream, direct, copy = (results.contenders[name] for name in ("stock", "stream", "direct", "device_copy"))
    assert stock.switch_s and direct.switch_s
    slower_half = max(results.export_alone_s, results.load_weights_alone_s)
    return "\n".join(
        [
            f"{results.model}: {results.tensors:,} tensors, {size(results.model_bytes)}, on {results.device}. Medians.",
            "",
            text_table(rows),
            "",
            f"Export alone: {seconds(results.export_alone_s)}. "
            f"load_weights alone: {seconds(results.load_weights_alone_s)}. "
            f"stream takes {stream.sync_s / slower_half:.2f}x the slower one.",
            f"direct takes {direct.sync_s / copy.sync_s:.2f}x the device copy. Stock takes "
            f"{stock.sync_s / direct.sync_s:.1f}x as long to sync and {stock.switch_s / direct.switch_s:.1f}x to switch.",
        ]
    )
