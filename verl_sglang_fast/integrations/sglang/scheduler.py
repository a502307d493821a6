"""The scheduler's entry point, our entries in `custom_weight_loader`, and the patches of SGLang's sleep."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from verl_sglang_fast.integrations.sglang.memory_saver import use_a_pool_for_each_tag
from verl_sglang_fast.receiver.receiver import Receiver, refuse
from verl_sglang_fast.transport.device import synchronize_all_streams

_receivers: dict[Any, Receiver] = {}
_drafts: list[Any] = []


def run_scheduler_process(server_args: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in for SGLang's function of this name, since the pools must exist before the model is loaded."""
    from sglang.srt.entrypoints import engine

    if server_args.enable_memory_saver:
        use_a_pool_for_each_tag()
    engine.run_scheduler_process(server_args, *args, **kwargs)


def load(model: Any, named_tensors: list[tuple[str, Any]]) -> None:
    """The request holds one pair, whose name is the ticket."""
    ((ticket, _),) = named_tensors
    if model not in _receivers:
        try:
            _set_up(model)
        except Exception as error:  # it would kill the scheduler
            refuse(ticket, model, error)
            return
    _receivers[model].serve(ticket)


def load_with_draft(model: Any, named_tensors: list[tuple[str, Any]]) -> None:
    """SGLang calls this twice for one request, first with the draft model. The second call syncs both."""
    if not _drafts:
        _drafts.append(model)
    if model is not _drafts[0]:
        load(model, named_tensors)


def attach(model: Any, receiver: Receiver, sleeping: Any) -> None:
    """`sleeping` is the module in which this SGLang puts a model to sleep."""
    _hook_sleep(sleeping)  # first: without it, the receiver must not serve
    _receivers[model] = receiver


def _set_up(model: Any) -> None:
    sleeping = import_module("sglang.srt.managers.scheduler_update_weights_mixin")
    for each in (model, *_drafts):
        _restore_cache_scales(each)
    attach(model, Receiver(model, draft=next(iter(_drafts), None)), sleeping)


def _restore_cache_scales(model: Any) -> None:
    """A dummy load of an FP8 model makes these random, no sync writes them, and Triton's attention divides by them."""
    for layer in model.modules():
        for name in ("k_scale", "v_scale"):
            scale, meant = getattr(layer, name, None), getattr(layer, f"{name}_float", None)
            if isinstance(scale, Tensor) and meant is not None:
                scale.data.fill_(meant)


@cache
def _hook_sleep(sleeping: Any) -> None:
    """SGLang calls these two functions just before it frees the weights and just after it maps them again.

    On their own they save only registered buffers.
    """
    export_state, import_state = sleeping._export_static_state, sleeping._import_static_state

    def before_sleep(model: Any) -> Any:
        _receivers[model].sleep_backup.save()
        state = export_state(model)
        # SGLang's copies of the buffers are only queued, and without a host backup the saver unmaps at once.
        synchronize_all_streams(next(model.parameters()).device)
        return state

    def after_waking(model: Any, state: Any) -> None:
        _receivers[model].sleep_backup.restore()
        import_state(model, state)

    sleeping._export_static_state, sleeping._import_static_state = before_sleep, after_waking
