"""What runs in SGLang's scheduler: its entry point, our `custom_weight_loader`s, and our hooks around them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, Protocol

from torch import nn

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.integrations.seam import Seam
from verl_sglang_fast.integrations.sglang import seams
from verl_sglang_fast.integrations.sglang.fp8 import leave_ragged_layers_unquantised, restore_cache_scales
from verl_sglang_fast.integrations.sglang.memory_saver import use_a_pool_for_each_tag
from verl_sglang_fast.integrations.sglang.start import build_and_note_start, randomise_only_parameters
from verl_sglang_fast.receiver.rearranging import watch_back_ends
from verl_sglang_fast.receiver.receiver import Receiver, refuse
from verl_sglang_fast.transport.device import synchronize_all_streams

STATE_POOL_KEY = "sglang_fast_state_pool_gib"
"""In the scheduler's report of its internal state."""


class ModelRunner(Protocol):
    model: nn.Module
    is_draft_worker: bool


_receivers: dict[nn.Module, Receiver] = {}
_runners: list[ModelRunner] = []


def run_scheduler_process(server_args: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in for SGLang's function of this name, for what must be in place before the model is loaded."""
    if server_args.enable_memory_saver and seams.MEMORY_SAVER.exists:
        use_a_pool_for_each_tag()
    seams.LOAD_MODEL.wrap(_load_and_note_runner)
    seams.REPORT_SIZES.wrap(_report_state_pool)
    hook_model_building()
    seams.RUN_SCHEDULER.get()(server_args, *args, **kwargs)


@cache
def hook_model_building() -> None:
    leave_ragged_layers_unquantised()
    seams.BUILD_MODEL.wrap(build_and_note_start)
    seams.RANDOMISE.wrap(randomise_only_parameters)
    if not seams.UPDATE_SESSIONS.exists:  # with those, SGLang would rearrange the weights again after us
        seams.BUILD_MODEL.wrap(_build_and_watch)


def load(model: nn.Module, named_tensors: list[tuple[str, object]]) -> None:
    """The request holds one pair, whose name is the ticket."""
    _serve(model, named_tensors, with_draft=False)


def load_with_draft(model: nn.Module, named_tensors: list[tuple[str, object]]) -> None:
    """SGLang calls this for the draft and for the target, in an order that varies. The target's call syncs both."""
    if model not in _drafts():
        _serve(model, named_tensors, with_draft=True)


def attach(model: nn.Module, receiver: Receiver, before_sleep: Seam, after_waking: Seam) -> None:
    _hook_sleep(before_sleep, after_waking)  # first: without it, the receiver must not serve
    _receivers[model] = receiver


def _build_and_watch(build: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    model = build(*args, **kwargs)
    watch_back_ends(model)
    return model


def _load_and_note_runner(load_model: Callable[..., Any], runner: ModelRunner, *args: Any, **kwargs: Any) -> Any:
    result = load_model(runner, *args, **kwargs)
    _runners.append(runner)
    return result


def _report_state_pool(report: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang's figure for the KV cache leaves out a hybrid model's recurrent state, which sleeps and wakes with it."""
    answer = report(scheduler, *args, **kwargs)
    with suppress(AttributeError):  # other models have no such pool, and the probes name a release that has moved it
        answer.internal_state[STATE_POOL_KEY] = float(scheduler.req_to_token_pool.mamba_pool.mem_usage)
    return answer


def _drafts() -> list[nn.Module]:
    return [runner.model for runner in _runners if runner.is_draft_worker]


def _serve(model: nn.Module, named_tensors: list[tuple[str, object]], with_draft: bool) -> None:
    ((ticket, _),) = named_tensors
    if model not in _receivers:
        try:
            _set_up(model, _only_draft() if with_draft else None)
        except Exception as error:  # it would kill the scheduler
            refuse(ticket, model, error)
            return
    _receivers[model].serve(ticket)


def _only_draft() -> nn.Module:
    drafts = _drafts()
    if len(drafts) != 1:
        raise SyncError(
            f"we can sync one draft model, and this engine has {len(drafts)}. "
            "Turn off actor_rollout_ref.model.mtp.enable_rollout, or use a draft with a single model."
        )
    return drafts[0]


def _set_up(model: nn.Module, draft: nn.Module | None) -> None:
    restore_cache_scales(model)
    if draft is not None:
        restore_cache_scales(draft)
    if seams.UPDATE_SESSIONS.exists:
        _hook_end_of_update()
    attach(model, Receiver(model, draft=draft), seams.BEFORE_SLEEP, seams.AFTER_WAKING)


@cache
def _hook_sleep(before_sleep: Seam, after_waking: Seam) -> None:
    """SGLang calls these two functions just before it frees the weights and just after it maps them again.

    On their own they save only registered buffers. See https://github.com/sgl-project/sglang/pull/34220
    """
    export_state, import_state = before_sleep.get(), after_waking.get()

    def save(model: nn.Module) -> object:
        _receivers[model].sleep_backup.save()
        state = export_state(model)
        # SGLang's copies of the buffers are only queued, and without a host backup the saver unmaps at once.
        synchronize_all_streams(next(model.parameters()).device)
        return state

    def restore(model: nn.Module, state: object) -> None:
        _receivers[model].sleep_backup.restore()
        import_state(model, state)

    before_sleep.set(save)
    after_waking.set(restore)


@cache
def _hook_end_of_update() -> None:
    """At the end of a session SGLang runs its post-load step again, after our proof has seen the weights."""
    end_update = seams.END_UPDATE.get()

    def end_and_compare(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for receiver in _receivers.values():
                stack.enter_context(receiver.post_processing())
            return end_update(*args, **kwargs)

    seams.END_UPDATE.set(end_and_compare)
