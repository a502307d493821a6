"""Have verl's `EngineRegistry` choose our subclass of each trainer.

It prefers the class of the vendor that VERL_ENGINE_VENDOR names. That is also how the offload mode reaches a critic,
whose worker never sees the rollout's settings.
"""

from __future__ import annotations

import os
import sys

from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine.base import EngineRegistry

from verl_sglang_fast.glue.verl09 import variables
from verl_sglang_fast.glue.verl09.trainer.engine import FastEngine
from verl_sglang_fast.glue.verl09.trainer.other_engines import FastAutomodelEngine, FastTorchTitanEngine


def register_engines() -> None:
    """For each trainer that is registered by now, and that we have not seen before."""
    vendor = os.environ[variables.ENGINE_VENDOR]
    device = os.environ.get("VERL_ENGINE_DEVICE") or get_device_name()
    for model_type, backends in EngineRegistry._engines.items():
        for backend, classes in backends.items():
            verls = classes.get((device, get_vendor())) or classes.get(device) or classes.get((device, "nvidia"))
            if verls is not None and (device, vendor) not in classes:
                ours = subclass_of(verls, variables.offload_mode_in(vendor))
                EngineRegistry.register(model_type, backend, device, vendor)(ours)


def subclass_of(verls: type, offload_mode: str) -> type[FastEngine]:
    return type(f"Fast{verls.__name__}", (_mixin_for(verls), verls), {"offload_mode": offload_mode})


def _mixin_for(verls: type) -> type[FastEngine]:
    megatron = sys.modules.get("verl.workers.engine.megatron.transformer_impl")  # an FSDP job need not have Megatron
    if megatron is not None and issubclass(verls, megatron.MegatronEngine):
        from verl_sglang_fast.glue.verl09.trainer.megatron_engine import FastMegatronEngine

        return FastMegatronEngine
    fsdp = sys.modules.get("verl.workers.engine.fsdp.transformer_impl")
    # Other back ends derive from it too, and have exports of their own.
    if fsdp is not None and getattr(verls, "get_per_tensor_param", None) is fsdp.FSDPEngine.get_per_tensor_param:
        from verl_sglang_fast.glue.verl09.trainer.fsdp_engine import FastFsdpEngine

        return FastFsdpEngine
    packages = {kind.__module__.removeprefix("verl.workers.engine.").partition(".")[0] for kind in verls.__mro__}
    if "torchtitan" in packages:
        return FastTorchTitanEngine
    return FastAutomodelEngine if "automodel" in packages else FastEngine
