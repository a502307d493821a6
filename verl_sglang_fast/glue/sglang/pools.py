"""What SGLang's own pool code makes of the memory that is left for its cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from math import ceil
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import nn

from verl_sglang_fast.glue.sglang import process_state, seams
from verl_sglang_fast.memory.job import GIB
from verl_sglang_fast.trace.operations import tensors_in

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

_DRAFT_TOKENS = 4
"""SGLang's default for MTP."""
_SAMPLES_GIB = (16, 64, 256, 1024)
"""Caches to try, until one is large enough. Some releases size the state otherwise in a very large one."""


class Pools(NamedTuple):
    """A cache of n tokens takes `fixed + n * token_bytes`, with the pools that grow in step with it."""

    token_bytes: int
    fixed: int
    plain: bool
    """Every layer caches every token, and there is no other pool."""


def measure_pools(model: nn.Module, config: ModelConfig, server_args: ServerArgs, asked: Mapping[str, Any]) -> Pools:
    """`asked` has all of the job's arguments. A draft model counts even where it cannot be built."""
    algorithm = server_args.speculative_algorithm or asked.get("speculative_algorithm")
    if algorithm and not server_args.speculative_algorithm:
        _override(server_args, speculative_num_draft_tokens=asked.get("speculative_num_draft_tokens") or _DRAFT_TOKENS)
    runner = _runner(model, config, server_args, "EAGLE" if algorithm == "NEXTN" else algorithm)
    configurator = create_memory_pool_configurator(runner)
    if runner.mambaish_config is None and not config.is_hybrid_swa:
        return Pools(int(configurator._cell_size), 0, plain=True)

    def tokens_in(gib: float) -> int:
        if runner.mambaish_config is not None:
            gib = _after_recurrent_state(runner, server_args, gib)
        return int(configurator.calculate_pool_sizes(int(gib * GIB), 1).max_total_num_tokens) if gib > 0 else 0

    small = next((gib for gib in _SAMPLES_GIB if tokens_in(gib)), _SAMPLES_GIB[-1])
    large = 2 * small
    few = tokens_in(small)
    many = tokens_in(large)
    token_bytes = (large - small) * GIB / (many - few)
    return Pools(ceil(token_bytes), max(0, int(small * GIB - few * token_bytes)), plain=False)


def adapter_bytes(model: nn.Module, config: ModelConfig, server_args: ServerArgs) -> int:
    """SGLang's pool for LoRA adapters, which it makes between its weights and its cache."""
    if not server_args.enable_lora:
        return 0
    from sglang.srt.lora.utils import EMBEDDING_NAMES, auto_detect_lora_target_modules, get_normalized_target_modules

    if "all" in server_args.lora_target_modules:
        targets = {*auto_detect_lora_target_modules(model), *EMBEDDING_NAMES}
    else:
        targets = get_normalized_target_modules(server_args.lora_target_modules)
    attributes = SimpleNamespace(
        base_hf_config=config.hf_text_config,
        base_model=model,
        dtype=config.dtype,
        max_loras_per_batch=server_args.max_loras_per_batch,
        max_lora_rank=server_args.max_lora_rank,
        target_modules=targets,
        tp_size=server_args.tp_size,
        attn_tp_size=process_state.attention_size(),
        tp_rank=0,
        eviction_policy="lru",
        lora_added_tokens_size=0,
    )
    pool = _call_with_attributes(seams.ADAPTER_POOL.get(), attributes)
    buffers = [value for name, value in vars(pool).items() if name.endswith("_buffer")]
    return sum(tensor.nbytes for tensor in tensors_in(buffers))


def _after_recurrent_state(runner: object, server_args: ServerArgs, gib: float) -> float:
    """SGLang writes the size that it chooses over the user's setting, which must be back for the next call."""
    slots = server_args.max_mamba_cache_size
    rest = float(seams.SIZE_STATE_POOL.get()(runner, gib))
    _override(server_args, max_mamba_cache_size=slots)
    return rest


def _override(server_args: ServerArgs, **values: object) -> None:
    if seams.RUNTIME_CONTEXT.exists:
        seams.RUNTIME_CONTEXT.get()().override("sglang_fast", **values)
    else:
        vars(server_args).update(values)


def _runner(model: nn.Module, config: ModelConfig, server_args: ServerArgs, algorithm: str | None) -> Any:
    """SGLang's own object for the pools, with only what sizing them reads."""
    layers = config.num_hidden_layers
    attributes = SimpleNamespace(
        model=model,
        model_config=config,
        server_args=server_args,
        device=server_args.device,
        dtype=config.dtype,
        model_dtype=config.dtype,
        num_effective_layers=layers,
        start_layer=0,
        end_layer=layers,
        layer_info=SimpleNamespace(start_layer=0, end_layer=layers, num_effective_layers=layers),
        use_mla_backend=config.attention_arch == AttentionArch.MLA,
        is_hybrid_swa=config.is_hybrid_swa,
        sliding_window_size=getattr(config, "sliding_window_size", None),
        spec_algorithm=SpeculativeAlgorithm.from_string(algorithm),
        is_draft_worker=False,
        enable_hisparse=False,
        draft_attention_backend=None,
        page_size=1,
        pp_size=1,
        dp_size=server_args.dp_size,
    )
    ModelRunner.configure_kv_cache_dtype(attributes)
    if not seams.CACHE_CONFIGURATOR.exists:  # from 0.5.16, that takes the runner's place
        runner = object.__new__(ModelRunner)
        vars(runner).update(vars(attributes))
        return runner
    attributes.attn_dp_size = server_args.tp_size // process_state.attention_size()
    attributes.ps = SimpleNamespace(pp_size=1, attn_dp_size=attributes.attn_dp_size)
    if seams.DRAFT_STATES.exists:
        attributes.spec_aux_config = seams.DRAFT_STATES.get()()
    if seams.RESOLVE_LAYERS.exists:
        attributes.layer_info = _call_with_attributes(seams.RESOLVE_LAYERS.get(), attributes)
    return _call_with_attributes(seams.CACHE_CONFIGURATOR.get(), attributes)


def _call_with_attributes(function: Callable[..., object], runner: SimpleNamespace) -> object:
    """Each parameter gets the runner's attribute of that name. One that is needed only for serving gets None."""
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if hasattr(runner, name) or parameter.default is parameter.empty:
            arguments[name] = getattr(runner, name, None)
    return function(**arguments)
