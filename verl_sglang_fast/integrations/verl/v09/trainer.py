"""verl's trainers, as the sender sees them. verl calls these its engines; we keep that word for SGLang."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor
from verl.utils.device import get_device_id

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.integrations.megatron.export import skip_adapter_search, without_padding
from verl_sglang_fast.integrations.megatron.parameter_store import HostCopyStore, ReloadingStore
from verl_sglang_fast.integrations.megatron.subclasses import as_plain_tensors, why_not_plain
from verl_sglang_fast.integrations.verl.v09 import seams
from verl_sglang_fast.integrations.verl.v09.fsdp_export import export_as_published
from verl_sglang_fast.integrations.verl.v09.offload import store_of
from verl_sglang_fast.layout.trace import Weights
from verl_sglang_fast.memory.job import PARAMETERS
from verl_sglang_fast.sender.trainer import InPlaceStore, ParameterStore, Trainer


class VerlTrainer(Protocol):
    """What we use of verl's `BaseEngine`."""

    module: Any
    is_param_offload_enabled: bool
    get_per_tensor_param: Callable[..., tuple[Weights, Any]]


class MegatronTrainer(VerlTrainer, Protocol):
    """And of its `MegatronEngine`, whose `module` is a list of chunks."""

    bridge: Any
    vanilla_bridge: bool
    """The bridge is mbridge, and not Megatron-Bridge."""
    model_config: Any
    peft_cls: object | None
    train_mode: Callable[..., AbstractContextManager[Any]]
    optimizer_step: Callable[..., Any]


def trainer_of(verls: VerlTrainer) -> Trainer | NotDirect:
    """The trainer, or the reason why it cannot be traced. It also makes the trainer export as we need."""

    def export() -> Weights:
        return verls.get_per_tensor_param(base_sync_done=True)[0]

    if _is_megatron(verls):
        return _megatron_trainer(verls, export)
    from verl.utils.fsdp_utils import fsdp_version

    module = getattr(verls, "module", None)
    mend_fsdp_export(verls)
    if module is None or fsdp_version(module) != 2 or hasattr(module, "peft_config"):
        return NotDirect(f"direct needs Megatron, or FSDP2 without LoRA, and this is another {type(verls).__name__}")
    reason = why_not_plain([module])
    if reason:
        return NotDirect(reason)
    # verl leaves these shards where they are during a sync: on the GPU, or in pinned memory.
    offloads = verls.is_param_offload_enabled or getattr(verls, "_uses_fsdp2_cpu_offload_policy", False)
    return Trainer([module], export, InPlaceStore(offloads))


@functools.cache
def trainer_for_syncs(verls: VerlTrainer) -> Trainer | NotDirect:
    """Once for each trainer, which may feed engines both beside it and on other GPUs."""
    return trainer_of(verls)


def mend_fsdp_export(verls: VerlTrainer) -> None:
    """Any other trainer is left as it is."""
    module = sys.modules.get("verl.workers.engine.fsdp.transformer_impl")
    if module is not None and type(verls).get_per_tensor_param is module.FSDPEngine.get_per_tensor_param:
        export_as_published(verls)


def gather_when_training_ends(trainer: MegatronTrainer) -> None:
    """Make one trainer leave its outermost `train_mode` with whole parameters.

    The gathers between mini-batches still overlap with their forward passes.
    """
    from verl_sglang_fast.integrations.megatron.param_gather import finish_param_gather

    verls_mode, verls_step = trainer.train_mode, trainer.optimizer_step
    depth, stepped = 0, False

    def optimizer_step(*args: Any, **kwargs: Any) -> Any:
        nonlocal stepped
        stepped = True
        return verls_step(*args, **kwargs)

    @contextmanager
    def train_mode(**kwargs: Any) -> Iterator[Any]:
        nonlocal depth, stepped
        with verls_mode(**kwargs) as entered:
            depth += 1
            try:
                yield entered
            finally:
                depth -= 1
            if depth == 0 and stepped:
                stepped = False
                finish_param_gather(trainer.module)

    trainer.train_mode, trainer.optimizer_step = train_mode, optimizer_step


def _is_megatron(verls: VerlTrainer) -> TypeGuard[MegatronTrainer]:
    module = sys.modules.get("verl.workers.engine.megatron.transformer_impl")  # an FSDP job need not have Megatron
    return module is not None and isinstance(verls, module.MegatronEngine)


def _megatron_trainer(verls: MegatronTrainer, export: Callable[[], Weights]) -> Trainer | NotDirect:
    from megatron.core.distributed import DistributedDataParallel

    if not all(isinstance(chunk, DistributedDataParallel) for chunk in verls.module):
        return NotDirect("direct needs Megatron's DDP, and this trainer uses Megatron-FSDP")
    if verls.peft_cls is not None:
        return NotDirect("direct needs a trainer without LoRA")
    reason = why_not_plain(verls.module)
    if reason:
        load = functools.partial(seams.RELOAD_PARAMETERS.get(), verls.module, load_grad=False)
        _export_from(ReloadingStore(verls.is_param_offload_enabled, load), verls, as_plain_tensors)
        return NotDirect(reason)
    store = HostCopyStore(verls.module, functools.partial(_parameters_leave, verls), torch.device(get_device_id()))
    _export_from(store, verls, iter)
    return Trainer(verls.module, export, store)


def _parameters_leave(verls: MegatronTrainer) -> bool:
    store = store_of(verls)
    return verls.is_param_offload_enabled and not (store and PARAMETERS in store.kept)


def _export_from(store: ParameterStore, verls: MegatronTrainer, convert: Callable[[Weights], Weights]) -> None:
    """Make one trainer export its parameters from wherever the store has them, without padding.

    verl would reload offloaded parameters to the GPU, beside the engine's, and afterwards copy them back unchanged.
    If they never leave the host, it finds nothing to offload.
    """
    verls_export = functools.partial(type(verls).get_per_tensor_param, verls)
    vocabulary = verls.model_config.hf_config.get_text_config().vocab_size
    if not verls.vanilla_bridge:
        skip_adapter_search(verls.bridge)

    def read(weights: Weights) -> Iterator[tuple[str, Tensor]]:
        with store.readable():
            yield from convert(without_padding(weights, vocabulary))

    def get_per_tensor_param(*args: Any, **kwargs: Any) -> tuple[Weights, Any]:
        with seams.RELOAD_PARAMETERS.replaced(lambda *args, **kwargs: None):
            weights, peft_config = verls_export(*args, **kwargs)
        if kwargs.get("base_sync_done"):
            return read(weights), peft_config
        # For a checkpoint engine, whose libraries may not take host memory that poses as the GPU's.
        return ((name, tensor.clone()) for name, tensor in read(weights)), peft_config

    verls.get_per_tensor_param = get_per_tensor_param
