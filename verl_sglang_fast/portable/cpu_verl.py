"""verl from 0.9.0 on the CPU. Ray still hands out logical GPUs."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.portable.torch_proxy import allocate_on_host

if TYPE_CHECKING:
    from verl.workers.engine.megatron.transformer_impl import MegatronEngine

after_import("verl.utils.megatron_utils")(allocate_on_host)


@after_import("verl.plugin.platform.platform_manager")
def _cpu_platform(module: ModuleType) -> None:
    from verl_sglang_fast.portable.cpu_platform import CpuPlatform

    module.PlatformRegistry.register(platform="cpu")(CpuPlatform)


@after_import("verl.utils.distributed")
def _one_backend(module: Any) -> None:
    """verl would ask for "cpu:gloo,cpu:gloo"."""
    initialize = module.initialize_global_process_group_ray

    def initialize_over_gloo(timeout_second: int | None = None, backend: str | None = None) -> object:
        return initialize(timeout_second, "gloo")

    module.initialize_global_process_group_ray = initialize_over_gloo


@after_import("verl.workers.engine.megatron.transformer_impl")
def _offload_frees_memory(module: ModuleType) -> None:
    """With "cpu" as the device too, verl takes every request to offload for one to load."""
    from verl_sglang_fast.portable.cpu_platform import ComputeDevice

    verls_to = module.MegatronEngine.to

    def to(engine: MegatronEngine, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        if isinstance(device, ComputeDevice):
            verls_to(engine, device, model, optimizer, grad)
            return
        # Without Megatron's own buffers, verl's offload would free the only copy.
        if model and not engine.engine_config.forward_only:
            module.offload_megatron_model_to_cpu(engine.module)
        if optimizer and engine.optimizer is not None:
            module.offload_megatron_optimizer(engine.optimizer)

    module.MegatronEngine.to = to


@after_import("verl_sglang_fast.glue.verl09.trainer.engine")
def _tell_the_two_apart(module: Any) -> None:
    from verl_sglang_fast.portable.cpu_platform import ComputeDevice

    module.is_accelerator = lambda device: isinstance(device, ComputeDevice)


@after_import("verl.workers.engine.megatron.utils")
def _seed_as_on_a_gpu(module: Any) -> None:
    """Some commits of verl's main branch seed Megatron only on CUDA and NPUs."""
    module.is_cuda_available = True
