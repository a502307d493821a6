"""SGLang's real model class as any one rank of an engine, on meta tensors.

It replaces SGLang's process-wide state, so it belongs in a process that will not serve or train.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

import sglang.srt.models.registry  # noqa: F401  (it imports every model, which fails under a meta default device)
import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import nn
from torch.overrides import TorchFunctionMode

from verl_sglang_fast.errors import ConfigError, describe
from verl_sglang_fast.glue.seam import replaced
from verl_sglang_fast.glue.sglang import process_state, seams
from verl_sglang_fast.glue.sglang.arguments import make_server_args, with_our_server_args
from verl_sglang_fast.glue.sglang.dims import dims_of
from verl_sglang_fast.glue.sglang.fp8 import leave_ragged_layers_unquantized
from verl_sglang_fast.glue.sglang.pools import Pools, adapter_bytes, measure_pools
from verl_sglang_fast.memory.inputs import EngineFootprint
from verl_sglang_fast.memory.settings import build_with_most
from verl_sglang_fast.trace.state import flat_storages

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

_ESSENTIAL = {
    *("device", "dtype", "trust_remote_code", "json_model_override_args", "context_length", "quantization"),
    *("tp_size", "dp_size", "ep_size", "enable_dp_attention", "attn_dp_size", "max_running_requests"),
}
"""Without these the figures would be of another engine. Any other argument may need kernels that are not here."""


@dataclass(frozen=True)
class MetaEngine:
    model: nn.Module
    config: ModelConfig
    server_args: ServerArgs


class _KeepOnMeta(TorchFunctionMode):
    """For a model that it takes from transformers, SGLang builds on meta tensors itself, and then allocates them."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function is torch.empty_like and args[0].is_meta:
            kwargs = {**(kwargs or {}), "device": "meta"}
        return function(*args, **(kwargs or {}))


def meta_engine(folder: Path | str, rank: int, **arguments: object) -> MetaEngine:
    """Only the process groups are stand-ins: loading weights asks them for ranks and sends nothing."""
    arguments = with_our_server_args({**arguments, "disable_piecewise_cuda_graph": True})
    arguments.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
    server_args = _server_args({**arguments, "model_path": str(folder)})
    process_state.publish(server_args, rank)
    size = server_args.tp_size

    def group_of(groups: list[list[int]], *args: object, **kwargs: object) -> SimpleNamespace:
        members = next(members for members in groups if rank in members)
        device_group = SimpleNamespace(
            rank=lambda: members.index(rank),
            size=lambda: len(members),
        )
        return SimpleNamespace(
            rank=rank,
            ranks=members,
            local_rank=0,
            rank_in_group=members.index(rank),
            world_size=len(members),
            is_first_rank=rank == members[0],
            is_last_rank=rank == members[-1],
            device_group=device_group,
            cpu_group=None,
            pynccl_comm=None,
        )

    for name, value in vars(parallel_state).items():
        if isinstance(value, SimpleNamespace):  # left by an earlier call
            setattr(parallel_state, name, None)
    process_state.set_world_group(group_of([list(range(size))]))
    with (
        seams.MAKE_GROUP.replaced(group_of),
        replaced(torch.distributed, "is_initialized", lambda: True),
        replaced(torch.distributed, "get_world_size", lambda: size),
    ):
        process_state.make_groups(server_args)

    config = process_state.set_up_attention(server_args)
    quantization = loader._get_quantization_config(config, LoadConfig())
    _build_fp8_as_an_engine_does()
    process_state.set_up_moe(server_args)
    # A dispatcher holds no weights, and DeepEP's needs its library and a real process group.
    without_dispatcher = seams.MAKE_DISPATCHER.replaced(lambda *args, **kwargs: mock.MagicMock(expert_mask_gpu=None))
    exchanges = arguments.get("moe_a2a_backend", "none") != "none"
    with (
        set_default_torch_dtype(config.dtype),
        torch.device("meta"),
        _KeepOnMeta(),
        without_dispatcher if exchanges else nullcontext(),
    ):
        model = loader._initialize_model(config, LoadConfig(), quantization)
    if quantization is None or quantization.get_name() == "fp8":  # any other runs kernels
        seams.DERIVE_TENSORS.get()(model)  # as at launch
    return MetaEngine(model, config, server_args)


@functools.cache
def _build_fp8_as_an_engine_does() -> None:
    seams.CHOOSE_FP8_METHOD.wrap(leave_ragged_layers_unquantized)


def _server_args(arguments: dict[str, object]) -> ServerArgs:
    if arguments["device"] != "cpu":
        return make_server_args(**arguments)
    # Some models refuse a CPU with SGLang's defaults for these, which size nothing.
    arguments = {"disable_overlap_schedule": True, **arguments}
    with suppress(AssertionError):  # Nemotron-H refuses Triton's attention
        return make_server_args(**{"attention_backend": "triton", **arguments})
    return make_server_args(**{"attention_backend": "torch_native", **arguments})


def measure_engine(folder: Path | str, arguments: dict[str, Any]) -> tuple[nn.Module, EngineFootprint]:
    """Rank 0's model and its sizes."""

    def build(some: dict[str, object]) -> tuple[MetaEngine, Pools, int]:
        engine = meta_engine(folder, 0, **some)
        pools = measure_pools(engine.model, engine.config, engine.server_args, arguments)
        return engine, pools, adapter_bytes(engine.model, engine.config, engine.server_args)

    # For sparse attention, SGLang asks the GPU which kernels to pick. Hopper's have the larger cache.
    as_hopper = replaced(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    try:
        with nullcontext() if torch.cuda.is_available() else as_hopper:
            (engine, pools, adapter), left_out = build_with_most(build, arguments, _ESSENTIAL.__contains__)
    except Exception as error:
        raise ConfigError(
            f"SGLang cannot build this model on {arguments['tp_size']} GPUs: {describe(error)}"
        ) from error
    weights = sum(flat.nbytes for flat in flat_storages(engine.model).values())
    splits_attention = any(hasattr(module, "layer_communicator") for module in engine.model.modules())
    footprint = EngineFootprint(
        weights=adapter + weights,
        token_bytes=pools.token_bytes,
        plain_cache=pools.plain,
        attention_size=process_state.attention_size(),
        context=engine.config.context_len,
        multimodal=bool(engine.config.is_multimodal),
        dims=dims_of(engine.config),
        fixed_cache=pools.fixed,
        adapter=adapter,
        splits_attention=splits_attention,
        left_out=tuple(f"{name} ({cause})" for name, cause in left_out.items()),
    )
    return engine.model, footprint
