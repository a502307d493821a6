"""Time whole steps of `main_ppo` under stock verl and under this plugin."""

from __future__ import annotations

import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.bench import step_probe
from verl_sglang_fast.cli.bench.events import EVENTS, Event, read_events
from verl_sglang_fast.cli.bench.grpo_contenders import Contender
from verl_sglang_fast.cli.bench.grpo_results import GrpoResults, GrpoRun
from verl_sglang_fast.cli.bench.meter import card_name
from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.demo.run import AGREEMENT, Metrics, follow
from verl_sglang_fast.cli.supervisor import Progress
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.options import PREFIX
from verl_sglang_fast.transport.device import synchronize

_STEPS, _WARM_STEPS = 7, 2
"""The first make Adam's state and compile kernels, and are not counted."""
_MOVED_BYTES = 16
"""For each parameter, that must cross PCIe while nothing computes: 2 come in, and with Adam's state 14 go out."""
_ACTOR = "actor_rollout_ref.actor"


class Step(NamedTuple):
    parts_s: dict[str, float]
    switch_s: float
    response_to_training_s: float


def time_grpo(contenders: list[Contender], device: str, folder: Path, log: Path) -> GrpoResults:
    runs = {}
    parameters = 0
    for number, contender in enumerate(contenders):
        name = contender.name
        Progress().say(f"Training with {name}. Log: {log}")
        file = folder / f"events{number}.jsonl"
        variables = {EVENTS: str(file), "VERL_USE_EXTERNAL_MODULES": step_probe.__name__}
        command = job.command(_overrides(device, contender), "wide" if device == "cuda" else "tiny")
        logged = follow(command, device, log, variables=variables)
        events = read_events(file)
        runs[name] = summarise(logged, events)
        Progress().say(f"{name}: a step takes {runs[name].step_s:.2f} s, and its switch {runs[name].switch_s:.3f} s")
        parameters = max(event.amount for event in events if event.what == "parameters")
    card = card_name(torch.device(device))
    nbytes = _MOVED_BYTES * parameters
    return GrpoResults(card, runs, parameters, nbytes, nbytes / _copy_speed(torch.device(device)))


def summarise(logged: list[Metrics], events: list[Event]) -> GrpoRun:
    steps = []
    began = 0.0
    for metrics, update in zip(logged, [event for event in events if event.what == "update"], strict=True):
        steps.append(_step(metrics, [event for event in events if began < event.ended <= update.started]))
        began = update.ended
    steps = steps[_WARM_STEPS:]
    counted = logged[_WARM_STEPS:]
    updates = [metrics["timing_s/update_weights"] for metrics in logged]
    return GrpoRun(
        update_weights_s=median(updates),
        update_weights_runs_s=updates,
        lowest_agreement=min(metrics[AGREEMENT] for metrics in logged),
        step_s=median(metrics["timing_s/step"] for metrics in counted),
        switch_s=median(step.switch_s for step in steps),
        switch_runs_s=[step.switch_s for step in steps],
        response_to_training_s=median(step.response_to_training_s for step in steps),
        parts_s={part: median(step.parts_s[part] for step in steps) for part in steps[0].parts_s},
        trainer_host_bytes=max(event.amount for event in events if event.what == "scoring"),
    )


def _step(metrics: Metrics, events: list[Event]) -> Step:
    """`events` are those before its update. Stock logs no switch, so the same sum is made from them."""
    (sleep,) = (event for event in events if event.what == "sleep")
    last_response = max(event.ended for event in events if event.what == "response")
    scoring = min(event.started for event in events if event.what == "scoring")
    sleep_s = sleep.seconds
    update_s = metrics["timing_s/update_weights"]
    offload_s = sum(event.seconds for event in events if event.what == "offload" and event.ended > scoring)
    switch_s = metrics.get(f"{ROLLOUT_NAME}/switch_s", sleep_s + offload_s + update_s)
    complete = min(sleep.started, max(event.ended for event in events if event.what == "marked"))
    parts = {
        "generation": metrics["timing_s/gen"] - (sleep.ended - last_response),
        "rewards": complete - last_response,
        "idle": sleep.started - complete,
        "sleep": sleep_s,
        "moves": switch_s - sleep_s - update_s,
        "training": metrics["timing_s/step"] - metrics["timing_s/gen"] - switch_s + sleep_s,
        "wake and sync": update_s,
    }
    return Step(parts, switch_s, scoring - last_response)


def _overrides(device: str, contender: Contender) -> list[str]:
    leaves = not contender.resident
    overrides = [
        *job.overrides(contender.rollout, device, _STEPS),
        f"{_ACTOR}.megatron.param_offload={leaves}",
        f"{_ACTOR}.megatron.optimizer_offload={leaves}",
        f"actor_rollout_ref.ref.megatron.param_offload={leaves}",
        f"{ROLLOUT}.free_cache_engine={leaves}",
        f"{_ACTOR}.use_kl_loss=True",
        f"{_ACTOR}.optim.lr=1e-5",
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=16",
    ]
    if contender.offload:
        # This job could keep the engine's weights, and one that fills its cards could not.
        overrides += [f"+{PREFIX}.offload={contender.offload}", f"+{PREFIX}.sleep=drop"]
    if device == "cuda":
        overrides += [f"{_ACTOR}.ppo_micro_batch_size_per_gpu=8", "data.max_response_length=384"]
        overrides += [f"{ROLLOUT}.ignore_eos=True", f"++{ROLLOUT}.engine_kwargs.sglang.max_total_tokens=32768"]
        overrides += [
            f"{ROLLOUT}.agent.num_workers=8",
            "reward.num_workers=8",
        ]  # verl's defaults, which the demo lowers
    return overrides


def _copy_speed(device: torch.device) -> float:
    """Bytes a second, from pinned host memory."""
    source = torch.zeros(1 << 30, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = source.to(device, copy=True)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        synchronize(device)
        times.append(time.perf_counter() - started)
    return source.nbytes / median(times)
