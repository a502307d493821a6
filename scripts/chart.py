"""Draw docs/benchmark.svg from docs/benchmark.json, the output of `verl-sglang-fast bench --json`."""

from __future__ import annotations

import json
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {
    "stock_offloaded": "trainer offloaded: stock verl",
    "direct_offloaded": "direct",
    "host_to_device_copy": "plain host-to-device copy",
    "stock": "trainer on the GPU: stock verl",
    "flattened_bucket": "flattened_bucket (slime's method)",
    "stream": "stream",
    "direct": "direct",
    "device_copy": "plain device copy",
}


def main() -> None:
    results = json.loads((DOCS / "benchmark.json").read_text())
    plt.rcParams["svg.hashsalt"] = "fixed"  # so that the same figures give the same file
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.5), sharex=True, sharey=True, layout="constrained")
    for panel, key, title in zip(panels, ("sync_s", "switch_s"), ("Sync", "Sleep, wake and sync"), strict=True):
        for row, name in enumerate(LABELS):
            seconds = results["contenders"][name][key]
            if seconds:
                colour = "#1f6feb" if name.startswith(("direct", "stream")) else "#8b949e"
                panel.plot(seconds, row, "o", color=colour, markersize=9)
                text = f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
                panel.annotate(text, (seconds, row), xytext=(9, 0), textcoords="offset points", va="center")
        panel.set(title=title, xscale="log", xlim=(0.008, 12), ylim=(len(LABELS) - 0.5, -0.5))
        panel.set_xticks([0.01, 0.1, 1, 10], ["10 ms", "100 ms", "1 s", "10 s"])
        panel.set_yticks(range(len(LABELS)), list(LABELS.values()))
        panel.axhline(list(LABELS).index("stock") - 0.5, color="#8b949e", linewidth=0.8)
        panel.grid(axis="x", alpha=0.3)
    figure.suptitle(f"{results['model']} on one {results['device']}: medians, on a logarithmic scale")
    figure.savefig(DOCS / "benchmark.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
