"""What `try` found, from the lines of verl's console logger. The field names are those of its JSON."""

from __future__ import annotations

import re
from collections import defaultdict
from math import inf, isnan, nan
from statistics import median

from msgspec import Struct

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.cli.bench.results import seconds_text
from verl_sglang_fast.cli.text_table import text_table

Step = dict[str, float]

_RECORD = re.compile(r"\bstep:(\d+) - (.*)")
_FIGURE = re.compile(r"([^\s:]+):(?:np\.\w+\()?(-?\d[\d.]*(?:e[-+]?\d+)?|nan\b)")
_MORE_FIGURES = re.compile(f" - {_FIGURE.pattern}")
_FROM_A_WORKER = re.compile(r"(.*?\bpid=\d+[^)\n]*\)\S* )?(.*)")
_CARD = re.compile(r"sglang_fast: +generation, rank \d+: +([\d.,]+) GiB")
_GAP = re.compile(r"sglang_fast: the engine's log-probabilities are within ([\d.]+)")
_STEP = "timing_s/step"
_UPDATE = "timing_s/update_weights"
_PATH = f"{ROLLOUT_NAME}/path"
_RENAMED = {"timing_s/timing_s/param_sync": _UPDATE}
"""From the names of the fully asynchronous trainer."""


class Run(Struct):
    """Times are medians, without the first step and without proofs. None means that the job did not log it."""

    rollout: str
    failure: str | None
    steps: int
    step_s: float | None
    switch_s: float | None
    sleep_s: float | None
    offload_s: float | None
    update_weights_s: float | None
    wake_s: float | None
    sync_s: float | None
    path: str | None
    syncs: int
    proved_syncs: int
    lowest_agreement: float | None
    trainer_peak_gib: float | None
    gpu_peak_gib: float | None
    local_gb_per_s: float | None = None
    remote_gb_per_s: float | None = None
    logprob_gap: float | None = None
    """From our comparison in the first step, which stops a job that fails it."""


class Trial(Struct):
    passed: bool
    """It is `proved`. Or the job's settings rule `direct` out, and the engine's probabilities are the trainer's."""
    proved: bool
    """Our run ended well, and each of its syncs passed the proof."""
    why_not_direct: str | None
    runs: list[Run]
    planned_gpu_peak_gib: float | None
    versions: dict[str, str | None]
    job: dict[str, bool | int | str | None]

    def as_text(self) -> str:
        times = ("step_s", "switch_s", "sleep_s", "offload_s", "update_weights_s", "wake_s", "sync_s")
        rows = [["", "steps", "step", "switch", "sleep", "offload", "wake+sync", "wake", "sync", "path", "proved"]]
        rows[0] += ["agreement", "trainer GiB", "GPU GiB", "plan GiB"]
        for run in self.runs:
            ours = run.rollout == ROLLOUT_NAME
            peaks = run.trainer_peak_gib, run.gpu_peak_gib, self.planned_gpu_peak_gib if ours else None
            failure = f" (failed: {run.failure})" if run.failure else ""
            row = [run.rollout + failure, str(run.steps)]
            for name in times:
                time = getattr(run, name)
                row.append("-" if time is None else seconds_text(time))
            row.append(run.path or "-")
            row.append(f"{run.proved_syncs} of {run.syncs}" if ours else "-")
            row.append("-" if run.lowest_agreement is None else f"{run.lowest_agreement:.3f}")
            for peak in peaks:
                row.append("-" if peak is None else f"{peak:.1f}")
            rows.append(row)
        notes = [
            "Times are medians, without the first step and without the proofs. Stock verl times only wake+sync.",
            "agreement: the lowest correlation of the engine's and the trainer's probabilities, of any step.",
            "GiB: the peaks of the trainer's allocator and of the whole GPU, and the latter as plan predicts it.",
        ]
        return "\n".join([text_table(rows), "", *notes, "", *self._exchange(), self._verdict()])

    def _exchange(self) -> list[str]:
        ours = self.runs[-1]
        speeds = {"within a host": ours.local_gb_per_s, "between hosts": ours.remote_gb_per_s}
        measured = [f"{speed:,.1f} GB/s a rank {where}" for where, speed in speeds.items() if speed is not None]
        return [f"The exchange carries {', and '.join(measured)}."] if measured else []

    def _verdict(self) -> str:
        ours = self.runs[-1]
        if self.proved:
            return "Every sync was proved bit-exact."
        if self.passed:
            return (
                f"Passed: the engine's log-probabilities are within {ours.logprob_gap} of the trainer's. Only a sync "
                f"by direct is proved bit for bit, and this job takes {ours.path}: {self.why_not_direct}."
            )
        if ours.failure:
            return f"Not proved: the job failed under {ROLLOUT_NAME}. Its log has the cause."
        if self.why_not_direct:
            return "Not proved: the job does not take direct, and no probabilities were compared. Its log says why."
        if ours.path not in (None, "direct"):
            return f"Not proved: the job fell back to {ours.path}. Its log says why."
        return "Not proved: the log does not show a proof for every sync."


def read_steps(log: str) -> list[Step]:
    """Those that trained or synced. A trainer may log one step in several records."""
    steps: dict[int, Step] = defaultdict(dict)
    for number, figures in _RECORD.findall("\n".join(_whole_records(log))):
        record = {_RENAMED.get(name, name): float(value) for name, value in _FIGURE.findall(figures)}
        # The fully asynchronous trainer logs a step under the number of the next sync.
        steps[int(min(int(number), record.get("training/global_step", inf)))] |= record
    return [step for _, step in sorted(steps.items()) if _STEP in step or _PATH in step]


def count_steps(log: str) -> int:
    """Those that trained."""
    return sum(_STEP in step for step in read_steps(log))


def _whole_records(log: str) -> list[str]:
    """Ray may forward a long line while it is half written. The rest then comes as a later line of the same worker."""
    records: list[str] = []
    latest: dict[str, int] = {}
    for worker, text in _FROM_A_WORKER.findall(log):
        if _RECORD.search(text):
            latest[worker] = len(records)
            records.append(text)
        elif worker in latest and _MORE_FIGURES.search(text):
            records[latest[worker]] += text
    return records


def card_gib(log: str) -> float | None:
    """As our start-up block gives it."""
    found = _CARD.search(log)
    return float(found[1].replace(",", "")) if found else None


def summarise(rollout: str, failure: str | None, log: str) -> Run:
    steps = read_steps(log)

    def column(name: str) -> list[float]:
        return [step[name] for step in steps if name in step]

    def seconds(name: str, with_proof: bool = False) -> float | None:
        times = [step[name] - with_proof * step.get(f"{ROLLOUT_NAME}/proof_s", 0) for step in steps if name in step]
        return median(times[1:] or times) if times else None

    paths = [PATHS_BY_CODE[int(code)] for code in column(_PATH)]
    if not paths and rollout != ROLLOUT_NAME and steps:
        paths = ["stock"]
    card = card_gib(log)
    least_free = min(column(f"{ROLLOUT_NAME}/least_free_gib"), default=None)
    reserved = column("actor/perf/max_memory_reserved_gb") + column("perf/max_memory_reserved_gb")
    agreements = column("training/rollout_actor_probs_pearson_corr")
    lowest_agreement = nan if any(map(isnan, agreements)) else min(agreements, default=None)
    if failure is None and lowest_agreement is not None and isnan(lowest_agreement):
        failure = "the agreement is nan"
    return Run(
        rollout=rollout,
        failure=failure,
        steps=len(column(_STEP)),
        step_s=seconds(_STEP, with_proof=True),
        switch_s=seconds(f"{ROLLOUT_NAME}/switch_s", with_proof=True),
        sleep_s=seconds(f"{ROLLOUT_NAME}/sleep_s"),
        offload_s=seconds(f"{ROLLOUT_NAME}/offload_s"),
        update_weights_s=seconds(_UPDATE, with_proof=True),
        wake_s=seconds(f"{ROLLOUT_NAME}/wake_s"),
        sync_s=seconds(f"{ROLLOUT_NAME}/sync_s", with_proof=True),
        path=" and ".join(dict.fromkeys(paths)) or None,
        syncs=len(column(_PATH)),
        proved_syncs=sum(step.get(f"{ROLLOUT_NAME}/proved") == 1 for step in steps),
        lowest_agreement=lowest_agreement,
        trainer_peak_gib=max(reserved, default=None),
        gpu_peak_gib=None if card is None or least_free is None else card - least_free,
        local_gb_per_s=min(column(f"{ROLLOUT_NAME}/local_gb_per_s"), default=None),
        remote_gb_per_s=min(column(f"{ROLLOUT_NAME}/remote_gb_per_s"), default=None),
        logprob_gap=max(map(float, _GAP.findall(log)), default=None),
    )
