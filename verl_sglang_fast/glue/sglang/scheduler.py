"""What runs in SGLang's scheduler: our `custom_weight_loader`s, and the hooks that serve their receivers."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.sglang import seams
from verl_sglang_fast.glue.sglang.fp8 import restore_cache_scales
from verl_sglang_fast.glue.sglang.lora import check_is_served
from verl_sglang_fast.receiver.coverage import has_start
from verl_sglang_fast.receiver.receiver import Receiver, refuse
from verl_sglang_fast.transport.device import synchronize_all_streams
from verl_sglang_fast.transport.messages import COMMIT

if TYPE_CHECKING:
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.managers.io_struct import GetInternalStateReqOutput
    from sglang.srt.managers.scheduler import Scheduler

STATE_POOL_KEY = "sglang_fast_state_pool_gib"
"""In the scheduler's report of its internal state."""


class ModelRunner(Protocol):
    model: nn.Module
    is_draft_worker: bool


_receivers: dict[nn.Module, Receiver] = {}
_runners: list[ModelRunner] = []


def load(model: nn.Module, named_tensors: list[tuple[str, object]]) -> None:
    """The request holds one pair, whose name is the ticket."""
    _serve(model, named_tensors, with_draft=False)


def load_with_draft(model: nn.Module, named_tensors: list[tuple[str, object]]) -> None:
    """SGLang calls this for the draft and for the target, in an order that varies. The target's call syncs both."""
    if model not in _drafts():
        _serve(model, named_tensors, with_draft=True)


def attach(model: nn.Module, receiver: Receiver) -> None:
    _receivers[model] = receiver


def note_runner(load_model: Function, runner: ModelRunner, *args: object, **kwargs: object) -> object:
    """A loader is given only a model, and we must tell the draft from the target."""
    result = load_model(runner, *args, **kwargs)
    _runners.append(runner)
    return result


def report_state_pool(
    report: Function, scheduler: Scheduler, *args: object, **kwargs: object
) -> GetInternalStateReqOutput:
    """SGLang's figure for the KV cache leaves out a hybrid model's recurrent state, which sleeps and wakes with it."""
    answer = report(scheduler, *args, **kwargs)
    with suppress(AttributeError):  # other models have no such pool, and the probes name a release that lacks it
        answer.internal_state[STATE_POOL_KEY] = float(scheduler.req_to_token_pool.mamba_pool.mem_usage)
    return answer


def save_before_sleep(export_state: Function, model: nn.Module) -> object:
    """SGLang calls this just before it frees the weights. On its own it saves only registered buffers.

    See https://github.com/sgl-project/sglang/pull/34220
    """
    if model in _receivers:
        _receivers[model].sleep_backup.save()
    state = export_state(model)
    # SGLang's copies of the buffers are only queued, and without a host backup the saver unmaps at once.
    synchronize_all_streams(next(model.parameters()).device)
    return state


def restore_after_waking(import_state: Function, model: nn.Module, state: object) -> None:
    if model in _receivers:
        _receivers[model].sleep_backup.restore()
    import_state(model, state)


def watch_end_of_update(end_update: Function, *args: object, **kwargs: object) -> object:
    """At the end of a session SGLang runs its post-load step again, after our proof has seen the weights."""
    with ExitStack() as stack:
        for receiver in _receivers.values():
            stack.enter_context(receiver.post_processing())
        return end_update(*args, **kwargs)


def fill_adapter(fill: Function, manager: LoRAManager, reference: LoRARef, tensors: dict[str, Tensor] | None) -> None:
    """Our request has no tensors. They have come just before it."""
    if tensors is None:
        (receiver,) = _receivers.values()
        tensors = receiver.take_adapter()
    fill(manager, reference, tensors)
    check_is_served(manager, reference.lora_id, tensors)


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
    if ticket == COMMIT:
        _receivers[model].commit(_on_all_ranks)
    else:
        _receivers[model].serve(ticket)
    _forget_image_embeddings()


def _forget_image_embeddings() -> None:
    """SGLang keeps a vision tower's outputs by the image's hash, and before 1.0 no flush of its cache drops them."""
    cache = seams.IMAGE_EMBEDDINGS.get()
    if cache is not None:
        cache.clear()


def _on_all_ranks(holds: bool) -> bool:
    """Over the group in which the engine's ranks share each request, so all are between the same two passes."""
    everywhere = torch.tensor(int(holds), device="cpu")
    dist.all_reduce(everywhere, dist.ReduceOp.MIN, seams.ENGINE_GROUP.get()().cpu_group)
    return bool(everywhere)


def _only_draft() -> nn.Module:
    drafts = _drafts()
    if len(drafts) != 1:
        raise SyncError(
            f"we can sync one draft model, and this engine has {len(drafts)}. "
            "Turn off actor_rollout_ref.model.mtp.enable_rollout, or use a draft with a single model."
        )
    return drafts[0]


def _set_up(model: nn.Module, draft: nn.Module | None) -> None:
    if not has_start(model):  # SGLang only logs a plugin's failure
        raise SyncError(
            "SGLang has not run our plugin, and its log may say why. Install verl-sglang-fast for the Python of this "
            "node again, so that its entry points are found."
        )
    restore_cache_scales(model)
    if draft is not None:
        restore_cache_scales(draft)
    attach(model, Receiver(model, draft=draft))
