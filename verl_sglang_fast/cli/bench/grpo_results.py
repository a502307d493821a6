"""What `bench --part grpo` found. The field names are those of its JSON."""

from __future__ import annotations

from msgspec import Struct

from verl_sglang_fast.cli.bench.grpo_contenders import CONTENDERS
from verl_sglang_fast.cli.bench.results import seconds_text, size_text
from verl_sglang_fast.cli.text_table import text_table

_CHART_WIDTH = 70
_MARKS = {
    "generation": "g",
    "rewards": "r",
    "idle": ".",
    "sleep": "S",
    "moves": "M",
    "training": "t",
    "wake and sync": "W",
}


class GrpoRun(Struct):
    """Times are medians."""

    update_weights_s: float
    update_weights_runs_s: list[float]
    lowest_agreement: float
    step_s: float
    switch_s: float
    switch_runs_s: list[float]
    response_to_training_s: float
    parts_s: dict[str, float]
    trainer_host_bytes: int
    """What the trainer's process has gained in resident memory since it imported Megatron."""


class GrpoResults(Struct):
    device: str
    rollouts: dict[str, GrpoRun]
    parameters: int
    offloaded_bytes: int
    """Of the actor, its optimizer and the reference: 16 for each parameter."""
    plain_copy_s: float
    """Computed for 16 bytes a parameter, from the measured speed of a copy to the device."""

    def wrong(self) -> list[str]:
        return [name for name, run in self.rollouts.items() if not run.lowest_agreement > 0.9]

    def as_text(self) -> str:
        rows = [["", "switch", "stock / this", "response to training", "step", "host memory", "lowest agreement"]]
        parts = [["", *_MARKS]]
        for name, run in self.rollouts.items():
            times = map(seconds_text, (run.response_to_training_s, run.step_s))
            switch = seconds_text(run.switch_s), self._gain(name)
            rows.append([name, *switch, *times, size_text(run.trainer_host_bytes), f"{run.lowest_agreement:.3f}"])
            parts.append([name, *(seconds_text(run.parts_s[part]) for part in _MARKS)])
        return "\n\n".join(
            [
                f"main_ppo with {self.parameters:,} parameters, on {self.device}. Medians.",
                text_table(rows),
                "\n".join(self._notes()),
                text_table(parts),
                self._chart(),
            ]
        )

    def _gain(self, name: str) -> str:
        """Only over a stock verl that keeps as much on the GPU."""
        (contender,) = (each for each in CONTENDERS.values() if each.name == name)
        stock = self._run_of(contender.compared_with)
        return "" if stock is None else f"{stock.switch_s / self.rollouts[name].switch_s:.1f}x"

    def _notes(self) -> list[str]:
        notes = [
            "Generation and training vary between runs. Training also holds any wait for transfers that overlap it."
        ]
        flags = self._run_of("fast-offloaded")
        auto = self._run_of("fast-auto")
        if flags:
            over_copy = flags.switch_s / self.plain_copy_s
            notes.append(f"The switch under offload=flags takes {over_copy:.2f}x a plain copy of 16 bytes a parameter.")
        if flags and auto:
            held = (flags.trainer_host_bytes - auto.trainer_host_bytes) / self.offloaded_bytes
            notes.append(f"Its host memory beyond that of auto is {held:.2f}x the bytes offloaded.")
        return notes

    def _run_of(self, key: str | None) -> GrpoRun | None:
        return self.rollouts.get(CONTENDERS[key].name) if key else None

    def _chart(self) -> str:
        scale = _CHART_WIDTH / max(sum(run.parts_s.values()) for run in self.rollouts.values())
        width = max(map(len, self.rollouts))
        lines = []
        for name, run in self.rollouts.items():
            bar = "".join(mark * round(scale * run.parts_s[part]) for part, mark in _MARKS.items())
            lines.append(f"{name:{width}}  {bar}")
        return "\n".join([*lines, ", ".join(f"{mark} {part}" for part, mark in _MARKS.items())])
