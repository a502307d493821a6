"""megatron-core on the CPU, over gloo."""

from __future__ import annotations

import contextlib
import logging
import sys
from typing import Any

from verl_sglang_fast.import_hooks import after_import, before_import
from verl_sglang_fast.portable.torch_proxy import allocate_on_host

_NAMES_CUDA_OUTRIGHT = (
    "distributed.finalize_model_grads",
    "distributed.param_and_grad_buffer",
    "optimizer",
    "optimizer.clip_grads",
    "optimizer.distrib_optimizer",
    "optimizer.optimizer",
    "pipeline_parallel.p2p_communication",
    "pipeline_parallel.schedules",
    "transformer.moe.moe_utils",
    "transformer.moe.router",
    "transformer.moe.token_dispatcher",
    "transformer.utils",
    "utils",
)
after_import(*(f"megatron.core.{name}" for name in _NAMES_CUDA_OUTRIGHT))(allocate_on_host)
after_import("megatron.bridge.models.minimax_m2.minimax_m2_bridge")(lambda module: allocate_on_host(module, True))


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class _Immediate:
    """A stream or an event. On the CPU all work is done by the time its call returns."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _nothing

    def record_event(self, *args: object) -> _Immediate:
        return self


@before_import("megatron.core")
def _current_gpu_is_the_cpu(_: object) -> None:
    import torch

    def rng_state(*args: object, **kwargs: object) -> torch.Tensor:
        return torch.get_rng_state()

    vars(torch.cuda).update(
        Event=_Immediate,
        Stream=_Immediate,
        current_device=lambda: "cpu",
        current_stream=_Immediate,
        default_stream=_Immediate,
        get_rng_state=rng_state,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        set_device=lambda device: None,  # PyTorch's compiler refuses one function under two names
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=_nothing,
    )
    vars(torch.cuda.random).update(get_rng_state=rng_state)
    for kind, name, method in (
        (torch.Tensor, "cuda", lambda self, *args, **kwargs: self),
        (torch.nn.Module, "cuda", lambda self, *args, **kwargs: self),
        (torch.Tensor, "pin_memory", lambda self, *args, **kwargs: self.clone()),
        (torch.Tensor, "record_stream", _nothing),
    ):
        setattr(kind, name, method)


@after_import("megatron.core.tensor_parallel.random")
def _one_generator(module: Any) -> None:
    module._set_cuda_rng_state = lambda state, *args, **kwargs: module.torch.set_rng_state(state)
    # It warns at each layer that the CPU's generator moved, which here is the point.
    logging.getLogger(module.__name__).setLevel(logging.ERROR)


@after_import("megatron.core.transformer.moe.token_dispatcher")
def _split_sizes_as_numpy(module: Any) -> None:
    """Megatron converts the sizes of its expert exchange only while it moves them off a GPU."""

    def to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> object:
        return tensor.numpy() if as_numpy and module.torch.is_tensor(tensor) else tensor

    module.maybe_move_tensor_to_cpu = to_host


@after_import("megatron.core.optimizer")
def _optimizer_sees_cuda_types(_: object) -> None:
    """The optimizer sorts parameters by comparing `Tensor.type()` with names like "torch.cuda.FloatTensor"."""
    import torch

    real = torch.Tensor.type

    def type_for_caller(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> object:
        answer = real(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(answer, str) and caller.startswith("megatron.core.optimizer"):
            return "torch.cuda." + answer.removeprefix("torch.")
        return answer

    torch.Tensor.type = type_for_caller  # type: ignore[method-assign, assignment]
