"""The real Megatron model and its real export as any one rank of a job, on meta tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.models.hf_pretrained import causal_lm
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from verl_sglang_fast.glue.megatron.export import skip_adapter_search
from verl_sglang_fast.glue.megatron.query_norm import leave_out_query_norm
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.portable.environment import MEGATRON_WITHOUT_FUSIONS
from verl_sglang_fast.sender.trainer import Trainer

if TYPE_CHECKING:
    from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
    from torch import nn

_LAYER = re.compile(r"(.*?\.)\d+\.")


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    cp: int = 1
    vpp: int | None = None
    transformer: dict[str, Any] = field(default_factory=dict)
    mtp: bool = False


@dataclass(frozen=True)
class MetaTrainer(Trainer):
    bridge: AutoBridge | None = None

    def sample_export(self, repeats: dict[str, int]) -> Weights:
        """An export with one layer of each kind. It notes in `repeats` for how many each of its tensors stands."""
        layers = defaultdict(list)
        for task in filter(None, _conversion_tasks(self.bridge, self.models)):
            layer = _LAYER.match(task.global_param_name)
            layers[layer[0] if layer else ""].append(task)
        kinds = defaultdict(list)
        for tasks in layers.values():
            kinds[tuple(map(_without_layer, tasks))].append(tasks)
        return self._one_of_each(list(kinds.values()), repeats)

    def _one_of_each(self, kinds: list[list[list[WeightConversionTask]]], repeats: dict[str, int]) -> Weights:
        for alike in kinds:
            for name, tensor in _export(self.bridge, self.models, alike[0]):
                repeats[name] = len(alike)
                yield name, tensor


@contextmanager
def meta_trainer(
    folder: Path, layout: Layout, rank: int, ranks: int, trust_remote_code: bool = False
) -> Iterator[MetaTrainer]:
    """No other rank exists, so its export covers only this rank's own pipeline stage."""
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        bridge = AutoBridge.from_hf_config(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
        # Gemma 3's bridge reads this, which a bridge that is made from a config alone lacks.
        shim = getattr(causal_lm, "_ConfigOnlyPretrainedShim", mock.Mock())
        with mock.patch.object(shim, "_model_name_or_path", str(folder), create=True):
            models = _build(bridge, layout)
        with mock.patch.multiple(dist, all_gather_object=_hear_only_ourselves, broadcast_object_list=mock.Mock()):
            skip_adapter_search(bridge)
            yield MetaTrainer(models, lambda: _export(bridge, models, _conversion_tasks(bridge, models)), bridge=bridge)
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _conversion_tasks(bridge: AutoBridge, models: Sequence[nn.Module]) -> list[WeightConversionTask]:
    return list(bridge._model_bridge.build_conversion_tasks(bridge.hf_pretrained, models))


def _export(bridge: AutoBridge, models: Sequence[nn.Module], tasks: list[WeightConversionTask]) -> Weights:
    weights: Weights = bridge.export_hf_weights(models, conversion_tasks=tasks, show_progress=False)
    return weights


def _without_layer(task: WeightConversionTask) -> tuple[str, object]:
    return _LAYER.sub(r"\1", task.global_param_name, count=1), getattr(task.param_weight, "shape", None)


def _build(bridge: AutoBridge, layout: Layout) -> list[nn.Module]:
    leave_out_query_norm()
    provider = bridge.to_megatron_provider(load_weights=False)
    without_mtp = {name: None for name in ("mtp_num_layers", "mtp_hybrid_override_pattern") if hasattr(provider, name)}
    overrides = {
        **({} if layout.mtp else without_mtp),
        **layout.transformer,
        **MEGATRON_WITHOUT_FUSIONS,
        "context_parallel_size": layout.cp,
        "virtual_pipeline_model_parallel_size": layout.vpp,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "sequence_parallel": layout.tp > 1,
        "perform_initialization": False,
    }
    provider.apply_overrides_and_finalize(dtype=torch.bfloat16, overrides=overrides)
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    first = parallel_state.is_pipeline_first_stage()
    last = parallel_state.is_pipeline_last_stage()
    with _AllocateOnMeta():
        if layout.vpp is None:
            return [provider.provide(first, last)]
        return [provider.provide(first and n == 0, last and n == layout.vpp - 1, n) for n in range(layout.vpp)]


class _AllocateOnMeta(TorchFunctionMode):
    """Megatron names a device for each parameter, so a default device would not do."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        device = {"device": "meta"} if function in (torch.empty, torch.zeros, torch.ones) else {}
        return function(*args, **{**(kwargs or {}), **device})


def _hear_only_ourselves(heard: list[object], mine: object, group: dist.ProcessGroup | None = None) -> None:
    heard[:] = [[] if isinstance(mine, list) else None] * len(heard)
    heard[dist.get_rank(group)] = mine
