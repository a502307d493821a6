"""SGLang from 0.5.12 on a CPU, with the tensor shapes that it has on a GPU."""

from __future__ import annotations

import os
from types import ModuleType
from typing import TYPE_CHECKING, Any

from verl_sglang_fast.import_hooks import after_import, before_import
from verl_sglang_fast.portable import cpu_matmul
from verl_sglang_fast.portable.torch_proxy import allocate_on_host

if TYPE_CHECKING:
    from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from torch import Tensor, nn

after_import("sglang.srt.layers.logits_processor", "sglang.srt.state_capturer.base")(allocate_on_host)


@after_import("sglang.srt.lora.layers", "sglang.srt.lora.backend.torch_backend")
def _lora_without_pinned_memory(module: ModuleType) -> None:
    module.torch.Tensor.pin_memory = module.torch.Tensor.clone
    allocate_on_host(module)


@after_import("sglang.srt.layers.linear", "megatron.core")
def _quicker_products(_: object) -> None:
    if os.environ.get(cpu_matmul.SWITCH):
        cpu_matmul.multiply_in_float32()


@before_import("sglang")
def _cpu_engine(_: object) -> None:
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"


@after_import("sgl_kernel.load_utils")
def _no_kernel_library(module: Any) -> None:
    """It needs a driver. Its Python wrappers stay, and raise if they are called."""
    module._preload_cuda_library = module._load_architecture_specific_ops = lambda: None


@after_import("sglang.srt.utils.common")
def _no_cpu_kernels(module: Any) -> None:
    """On processors with AMX, SGLang would repack its weights for kernels that this build lacks."""
    module.cpu_has_amx_support = lambda: False


@after_import(
    "sglang.srt.layers.linear",
    "sglang.srt.layers.moe.fused_moe_triton.layer",
    "sglang.srt.layers.parameter",
    "sglang.srt.layers.quantization.fp8",  # so that FP8 weights load at all, though nothing here multiplies by them
    "sglang.srt.models.qwen3_5",
    "sglang.srt.models.qwen3_next",
)
def _load_as_on_a_gpu(module: Any) -> None:
    """The loaders' branches for CPUs pad a tensor of the wrong shape, where those for GPUs refuse it."""
    module._is_cpu = False


@after_import("sglang.srt.layers.attention.mamba.mamba", "sglang.srt.model_loader.weight_utils")
def _load_mixers_as_on_a_gpu(module: Any) -> None:
    """These pad too, and ask for the device at each call."""
    module.is_cpu = lambda: False


@after_import("sglang.srt.models.deepseek_common.deepseek_weight_loader")
def _dequantize_as_on_a_gpu(module: Any) -> None:
    """Elsewhere, MLA's `w_kc` is quantized again, with one scale."""
    module._is_cuda = True


@after_import("sglang.srt.configs.update_config")
def _no_padding(module: Any) -> None:
    """Only on the CPU does SGLang pad heads and MLP widths."""
    module.adjust_config_with_unaligned_cpu_tp = lambda model_config, *args: model_config


@after_import("sglang.srt.model_executor.model_runner")
def _no_thread_binding(module: ModuleType) -> None:
    """It wants a NUMA node for each rank, and only the AMX kernels use the result."""
    module.ModelRunner.init_threads_binding = lambda runner: setattr(runner, "local_omp_cpuid", None)


@after_import("sglang.srt.distributed.parallel_state")
def _gloo_only(module: Any) -> None:
    make_group = module.init_model_parallel_group

    def make_gloo_group(*args: object, **kwargs: object) -> object:
        kwargs.update(use_pynccl=False, use_custom_allreduce=False)
        return make_group(*args, **kwargs)

    module.init_model_parallel_group = make_gloo_group


@after_import("sglang.srt.layers.rotary_embedding.factory")
def _rope_without_scaling(module: Any) -> None:
    """The CPU's own RoPE exists only with YaRN."""
    yarn_rope = module.get_rope_cpu

    def get_rope_cpu(*args: object) -> object:
        scaling = args[5]
        return yarn_rope(*args) if scaling else module.get_rope(*args[:8])

    module.get_rope_cpu = get_rope_cpu


@after_import("sglang.srt.models.deepseek_common.attention_backend_handler")
def _absorbed_mla(module: ModuleType) -> None:
    """Under `torch_native`, the default prefill would read the latent cache as keys and values."""
    module.AttentionBackendRegistry.register("torch_native", lambda attention, batch: module.AttnForwardMethod.MLA)


@after_import("sglang.srt.layers.attention.attention_registry")
def _no_recurrent_kernels(module: Any) -> None:
    """This build has none for the CPU. Without them a server of such a model starts, but cannot generate."""
    module.attn_backend_wrapper = lambda runner, backend: backend


@after_import("sglang.srt.layers.moe.fused_moe_native")
def _skip_remote_experts(module: Any) -> None:
    """With expert parallelism an expert on another rank has id -1, which the plain forward cannot take."""
    forward = module.moe_forward_native

    def forward_local_experts(
        layer: nn.Module, hidden: Tensor, topk: StandardTopKOutput, config: MoeRunnerConfig
    ) -> object:
        weights, ids, _ = topk
        local = ids >= 0
        if local.all():
            return forward(layer, hidden, topk, config)
        # One choice at a time, because the forward also needs each token's ids to differ.
        choices = zip((weights * local).split(1, dim=1), ids.clamp(min=0).split(1, dim=1), strict=True)
        return sum(forward(layer, hidden, (weight, expert, None), config) for weight, expert in choices)

    module.moe_forward_native = forward_local_experts


@after_import("sglang.srt.utils.torch_memory_saver_adapter")
def _memory_saver(module: ModuleType) -> None:
    from verl_sglang_fast.portable.memory_saver import HostMemorySaver

    make_adapter = module.TorchMemorySaverAdapter.create
    saver = HostMemorySaver()

    def create(enable: bool) -> object:
        return saver if enable else make_adapter(False)

    module.TorchMemorySaverAdapter.create = staticmethod(create)
