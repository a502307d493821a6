"""SGLang 0.4.6.post5 and 0.4.8.post1 on a CPU, deciding their tensors' shapes as they do on Hopper."""

from __future__ import annotations

import inspect
from typing import Any
from unittest import mock

from harness.portable.verl05.without_kernels import importable_without_kernels
from verl_sglang_fast.import_hooks import after_import, before_import
from verl_sglang_fast.portable.environment import sglang_arguments
from verl_sglang_fast.portable.torch_proxy import allocate_on_host

_LAYERS = "sglang.srt.layers"
_MOST_TOKENS = 4096


before_import(
    *(f"{_LAYERS}.{name}" for name in ("activation", "layernorm", "rotary_embedding")),
    *(f"{_LAYERS}.moe.{name}" for name in ("ep_moe.layer", "fused_moe_triton.fused_moe")),
    *(f"{_LAYERS}.quantization.{name}" for name in ("fp8", "utils", "compressed_tensors.compressed_tensors_moe")),
    "sglang.srt.models.deepseek_v2",
    "sglang.srt._custom_ops",
)(importable_without_kernels)


@after_import("triton")
def _nothing_to_tune(module: Any) -> None:
    """The decorator asks for a GPU's driver as soon as it is applied."""
    module.autotune = lambda *args, **kwargs: lambda kernel: kernel


@after_import("sglang.srt.server_args")
def _cpu_arguments(module: Any) -> None:
    """Here and not in verl's config, because stock verl 0.5 passes on no arguments."""
    complete = module.ServerArgs.__post_init__

    def __post_init__(arguments: Any) -> None:
        vars(arguments).update(sglang_arguments("cpu"), sleep_on_idle=False, mm_attention_backend=None)
        arguments.max_total_tokens = min(arguments.max_total_tokens or _MOST_TOKENS, _MOST_TOKENS)
        complete(arguments)

    module.ServerArgs.__post_init__ = __post_init__


@after_import("sglang.srt.managers.scheduler")
def _rest_when_idle(module: Any) -> None:
    """Otherwise each scheduler spins on a core that the trainer needs."""
    check = module.Scheduler.check_memory

    def check_memory(scheduler: Any) -> None:
        check(scheduler)
        if scheduler.recv_from_tokenizer is not None:  # the other ranks wait for this one
            scheduler.recv_from_tokenizer.poll(100)

    module.Scheduler.check_memory = check_memory


@after_import("sglang.srt.model_executor.model_runner")
def _mla_and_host_tensors(module: Any) -> None:
    adjust = module.ModelRunner.model_specific_adjustment

    def model_specific_adjustment(runner: Any) -> None:
        with mock.patch.object(runner, "use_mla_backend", False):  # it refuses MLA on the CPU
            adjust(runner)

    module.ModelRunner.model_specific_adjustment = model_specific_adjustment
    module.torch.cuda.current_device = lambda: "cpu"


@after_import("sglang.srt.distributed.parallel_state")
def _gloo_only(module: Any) -> None:
    start = module.GroupCoordinator.__init__
    signature = inspect.signature(start)

    def __init__(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        start(**{name: False if name.startswith("use_") else value for name, value in given.items()})

    def all_reduce(group: Any, tensor: Any) -> Any:
        module.torch.distributed.all_reduce(tensor, group=group.device_group)
        return tensor

    def all_gather(group: Any, tensor: Any, dim: int = -1) -> Any:
        parts = [tensor.new_empty(tensor.shape) for _ in range(group.world_size)]
        module.torch.distributed.all_gather(parts, tensor.contiguous(), group=group.device_group)
        return module.torch.cat(parts, dim)

    module.GroupCoordinator.__init__ = __init__
    module.GroupCoordinator.all_reduce, module.GroupCoordinator.all_gather = all_reduce, all_gather


@after_import(f"{_LAYERS}.rotary_embedding")
def _rope_without_scaling(module: Any) -> None:
    """The CPU's own RoPE exists only with YaRN."""
    yarn_rope = module.get_rope_cpu
    module.get_rope_cpu = lambda *args: yarn_rope(*args) if args[5] else module.get_rope(*args[:8])


@after_import(f"{_LAYERS}.moe.fused_moe_triton.layer")
def _plain_experts(module: Any) -> None:
    plain = module.moe_forward_native
    known = inspect.signature(plain).parameters
    module.UnquantizedFusedMoEMethod.forward_native = lambda method, **given: plain(
        **{name: value for name, value in given.items() if name in known}
    )


@after_import("sglang.srt.models.deepseek_v2")
def _deepseek_as_on_hopper(module: Any) -> None:
    """Shared-expert fusion turns itself on only there. And `torch_native` can serve only absorbed MLA."""
    model = module.DeepseekV2ForCausalLM
    name = next(name for name in vars(model) if name.startswith("determine_"))
    decide = getattr(model, name)

    def decide_on_hopper(*args: Any) -> None:
        with mock.patch.object(module, "_is_cuda", True), mock.patch("torch.cuda.get_device_capability") as capability:
            capability.return_value = 9, 0
            decide(*args)

    setattr(model, name, decide_on_hopper)
    module.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *args: module.AttnForwardMethod.MLA


@after_import("sglang.srt.torch_memory_saver_adapter")
def _memory_saver(module: Any) -> None:
    from verl_sglang_fast.portable.memory_saver import HostMemorySaver

    make_adapter, saver = module.TorchMemorySaverAdapter.create, HostMemorySaver()
    module.TorchMemorySaverAdapter.create = staticmethod(lambda enable: saver if enable else make_adapter(False))


after_import(f"{_LAYERS}.logits_processor", f"{_LAYERS}.rotary_embedding")(allocate_on_host)
