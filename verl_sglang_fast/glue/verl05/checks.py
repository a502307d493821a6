"""What can be found wrong with a job before its model is loaded."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator, Mapping
from functools import cache

import torch
from omegaconf import DictConfig

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.seam import MEGATRON
from verl_sglang_fast.glue.verl.config import option_faults, parse_rollout
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.spec import RolloutSpec
from verl_sglang_fast.glue.verl.stack import V05, check_stack
from verl_sglang_fast.log import logger
from verl_sglang_fast.options import PREFIX
from verl_sglang_fast.packages import ROCM_REFUSAL, torch_is_for_rocm
from verl_sglang_fast.transport.ipc import cuda_driver

_ARGUMENTS = f"{ROLLOUT}.engine_kwargs.sglang"
_VERLS_OWN = {
    *("model_path", "dtype", "tp_size", "nnodes", "node_rank", "dist_init_addr", "port"),
    *("base_gpu_id", "gpu_id_step", "enable_memory_saver"),
}
_UNSERVED = {
    "dp_size": "data-parallel engines",
    "enable_dp_attention": "DP attention",
    "pp_size": "a pipelined engine",
    "quantization": "a quantized rollout",
    "torchao_config": "a quantized rollout",
    "speculative_algorithm": "a draft model",
    "lora_paths": "LoRA adapters",
    "enable_eplb": "experts that move while the engine runs",
    "n_share_experts_fusion": "SGLang 0.4.6's shared-expert fusion, which clones that expert at each update",
}


def check_config(config: DictConfig) -> None:
    """`config` is a worker's: `actor_rollout_ref`."""
    check_installed_code()
    spec = parse_rollout(config.rollout, config.model)
    found = list(_faults(config.rollout, spec))
    if found:
        raise ConfigError.listing(found)
    if spec.options.offload == "auto":
        logger.warning("sglang_fast: offload=auto needs verl 0.9. verl 0.5 offloads the trainer as its own flags say.")


@cache
def check_installed_code() -> None:
    for warning in check_stack(V05, {MEGATRON}):
        logger.warning("sglang_fast: %s", warning)
    if torch_is_for_rocm():
        raise ConfigError(ROCM_REFUSAL)
    if torch.cuda.is_available():
        cuda_driver()


def _faults(rollout: DictConfig, spec: RolloutSpec) -> Iterator[str]:
    yield from option_faults(rollout)
    if rollout.mode == "async" and not rollout.free_cache_engine:
        yield (
            "With mode=async, verl 0.5 syncs weights only when it wakes the engine, so free_cache_engine=False would "
            f"never sync. Set {ROLLOUT}.free_cache_engine=True, and +{PREFIX}.sleep=keep to keep the weights awake."
        )
    if spec.options.in_flight == "continue":
        yield f"{PREFIX}.in_flight=continue needs verl 0.9, and engines on GPUs of their own. Remove it."
    given = spec.sglang_arguments
    dummy = (given.get("load_format") or rollout.load_format).startswith("dummy")
    if dummy and (given.get("enable_ep_moe") or given.get("enable_deepep_moe")):
        yield f"A dummy load leaves the scales of SGLang's EP layer random. Set {ROLLOUT}.load_format=auto."
    yield from _argument_faults(given)


def _argument_faults(given: Mapping[str, object]) -> Iterator[str]:
    from sglang.srt.server_args import ServerArgs

    from verl_sglang_fast.glue.sglang.v04.features import HAS_FUSION_SWITCH

    defaults = {field.name: field.default for field in dataclasses.fields(ServerArgs)}
    for name, value in given.items():
        if value is None:
            continue
        if name == "disable_shared_experts_fusion":
            if not value and not HAS_FUSION_SWITCH:
                yield f"{_ARGUMENTS}.{name}=False needs SGLang 0.4.8.post1: 0.4.6 clones that expert at each update."
        elif name not in defaults:
            nearest = difflib.get_close_matches(name, defaults, n=1, cutoff=0)[0]
            yield f"{_ARGUMENTS}.{name} is not an argument of this SGLang. Did you mean {nearest}?"
        elif name in _VERLS_OWN:
            yield f"{_ARGUMENTS}.{name} cannot be set, because verl sets it from its own settings. Remove it."
        elif name in _UNSERVED and value != defaults[name]:
            yield f"On verl 0.5, {ROLLOUT_NAME} cannot serve {_UNSERVED[name]}. Remove {_ARGUMENTS}.{name}."
