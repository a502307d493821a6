"""Run the check of the probabilities inside the actor's first training pass, before its optimizer steps.

Every trainer's samples pass there, also in bypass mode, which has no pass for the old probabilities.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from verl.utils.device import get_device_id

from verl_sglang_fast.glue.verl.agreement import Agreement, say_not_compared
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.glue.verl09.fixes.oldest_version import OLDEST
from verl_sglang_fast.options import Options

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from tensordict import TensorDict
    from verl.workers.engine_workers import ActorRolloutRefWorker

_ENGINES = "rollout_log_probs"


def check_first_step(worker: ActorRolloutRefWorker) -> FirstStep | None:
    """In each of the actor's workers, once it has its model."""
    rollout = worker.config.rollout
    reason = _why_not_comparable(rollout)
    if reason:
        say_not_compared(reason)
        return None
    most_gap = Options.from_custom(rollout.get("custom")).max_logprob_gap
    first_step = FirstStep(Agreement(most_gap, rollout.top_p, torch.device(get_device_id())))
    verls_update = worker.update_weights

    def update_weights(global_steps: int | None = None, *args: object, **kwargs: object) -> object:
        """Only this method hears the version of each of verl's syncs, whichever checkpoint engine carries it.

        See https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/engine_workers.py#L728
        """
        first_step.note_sync(global_steps or 0)
        return verls_update(global_steps, *args, **kwargs)

    worker.update_weights = update_weights
    return first_step


class FirstStep:
    """A resumed asynchronous job starts with stored samples of older weights, which must not count."""

    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement
        self._version = 0
        self._is_as_synced = True
        self._done = False

    def note_sync(self, version: int) -> None:
        self._version = version
        self._is_as_synced = True

    def begin(self) -> bool:
        """Before each training pass. Returns whether to compare in it."""
        is_due = self._is_as_synced and not self._done
        self._is_as_synced = False
        return is_due

    def comparing(self, loss_function: Callable[..., object]) -> Callable[..., object]:
        def compare_and_pass_on(*args: object, **kwargs: Any) -> object:
            if kwargs.get("model_output") and _ENGINES in kwargs["data"]:  # distillation also calls it for logits
                self._compare(kwargs["model_output"], kwargs["data"])
            return loss_function(*args, **kwargs)

        return compare_and_pass_on

    def judge(self) -> None:
        self._done = self._agreement.judge()

    def _compare(self, output: Mapping[str, torch.Tensor], data: TensorDict) -> None:
        if "log_probs" not in output:
            return
        with torch.no_grad():
            trainers = seams.RESPONSES_OF.get()(output["log_probs"], data)
        padded = data.select(_ENGINES, "response_mask").to_padded_tensor()
        fresh = [version is None or version >= self._version for version in _versions(data)]
        counted = padded["response_mask"].bool() & torch.tensor(fresh, device=trainers.device)[:, None]
        self._agreement.add(padded[_ENGINES], trainers, counted)


def _versions(data: TensorDict) -> list[int | None]:
    """For each sample, that of the oldest weights which have made any of it."""
    if OLDEST in data:
        return list(data[OLDEST])
    if "extra_fields" in data:
        return [fields.get(OLDEST) for fields in data["extra_fields"]]
    return [None] * len(data)


def _why_not_comparable(rollout: DictConfig) -> str | None:
    if not seams.RESPONSES_OF.exists:
        return f"the installed code lacks {seams.RESPONSES_OF}"
    if not rollout.calculate_log_probs:
        return "rollout.calculate_log_probs is off"
    if not rollout.temperature:
        return "rollout.temperature is 0"
    if rollout.temperature != 1 and os.environ.get("SGLANG_RETURN_ORIGINAL_LOGPROB", "").lower() in ("1", "true"):
        return "SGLANG_RETURN_ORIGINAL_LOGPROB leaves the temperature out of the engine's"
    return None
