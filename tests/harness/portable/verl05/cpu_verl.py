"""verl 0.5.0 on the CPU. Ray still hands out logical GPUs."""

from __future__ import annotations

from typing import Any

from harness.portable.verl05.without_kernels import importable_without_kernels
from verl_sglang_fast.import_hooks import after_import, before_import
from verl_sglang_fast.portable.torch_proxy import allocate_on_host

after_import("verl.utils.megatron_utils")(allocate_on_host)
# A critic takes its value head from beside these.
before_import(
    *(
        f"verl.models.llama.megatron.{name}"
        for name in ("layers.parallel_attention", "layers.parallel_rmsnorm", "modeling_llama_megatron")
    )
)(importable_without_kernels)


@after_import("verl.utils.device")
def _cpu_is_the_accelerator(module: Any) -> None:
    from verl_sglang_fast.portable.cpu_device import DEVICE_MODULE

    module.get_torch_device = lambda: DEVICE_MODULE
    module.get_nccl_backend = lambda: "gloo"
    module.get_visible_devices_keyword = lambda: "CUDA_VISIBLE_DEVICES"


@after_import("verl.utils.megatron_utils")
def _offload_copies(module: Any) -> None:
    """verl offloads with `.cpu().pin_memory()` and then frees the original, so one of the two must copy."""
    import torch

    torch.Tensor.pin_memory = torch.Tensor.clone  # type: ignore[method-assign, assignment]


@after_import("verl.utils.megatron_utils")
def _no_device_number(module: Any) -> None:
    """verl joins the device's name and its number, which here are both "cpu"."""
    kind: Any = module.torch.nn.Module
    move = kind.to
    kind.to = lambda model, *args, **kwargs: model if args == ("cpu:cpu",) else move(model, *args, **kwargs)


@after_import("verl.utils.profiler.performance")
def _average_without_nccl(module: Any) -> None:
    """gloo cannot average."""

    def reduce_timing(timing: dict[str, float]) -> dict[str, float]:
        total = module.torch.tensor([timing[name] for name in sorted(timing)], dtype=module.torch.float32)
        module.dist.all_reduce(total)
        return dict(zip(sorted(timing), (total / module.dist.get_world_size()).tolist(), strict=True))

    module.reduce_timing = reduce_timing


@after_import("verl.workers.rollout.async_server")
def _listen_on_loopback(module: Any) -> None:
    """verl's server would listen on every interface."""
    configure = module.uvicorn.Config
    module.uvicorn.Config = lambda app, **settings: configure(app, **{**settings, "host": "127.0.0.1"})


@after_import("mbridge.core.bridge")
def _scatter_contiguous_shards(module: Any) -> None:
    """gloo sends a strided tensor's memory as it lies, with no error."""
    split = module.Bridge._weight_split_across_tp
    module.Bridge._weight_split_across_tp = lambda *args: [shard.contiguous() for shard in split(*args)]
