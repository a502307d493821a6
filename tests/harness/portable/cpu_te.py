"""Transformer Engine 2.16's own Python layers, without its compiled libraries.

They build, load, export and offload on the CPU. They run no forward, since only the kernels that make FP8
parameters have stand-ins.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

from verl_sglang_fast.import_hooks import after_import, before_import
from verl_sglang_fast.portable.torch_proxy import allocate_on_host

_SKIPS_LIBRARIES = "NVTE_PROJECT_BUILDING"
_HOPPER = (9, 0)
_CUDNN_9_19 = 91900

after_import(
    "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention",
    "transformer_engine.pytorch.optimizers.fused_adam",
)(allocate_on_host)


class _OpenEnum(type):
    """Numbers its members in the order of their first use, which for the slots of FP8 tensors is their real order."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        known = [value for value in vars(cls).values() if isinstance(value, cls)]
        member = cls(len(known))
        setattr(cls, name, member)
        return member


class _Extension(ModuleType):
    """In place of the compiled module. Its classes are enums, and its functions are kernels."""

    __all__ = ("get_cudnn_version",)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"Transformer Engine's kernel {name} needs a GPU")

        if name[0].isupper():
            setattr(self, name, _OpenEnum(name, (int,), {"__module__": self.__name__}))
        else:
            setattr(self, name, kernel)
        return getattr(self, name)

    def get_cudnn_version(self) -> int:
        return _CUDNN_9_19

    def create_empty_quantized_tensor(self, quantizer: Any, shape: list[int], dtype: Any, *placement: Any) -> Any:
        """Only in square blocks, as the blockwise recipe holds weights, and without the backward pass's transpose."""
        import torch
        from transformer_engine.pytorch import Float8BlockwiseQTensor  # type: ignore[import-not-found]

        if getattr(quantizer, "block_scaling_dim", None) != 2:
            raise NotImplementedError(f"this {type(quantizer).__name__} needs a GPU")
        return Float8BlockwiseQTensor(
            shape,
            dtype,
            rowwise_data=torch.empty(shape, dtype=torch.uint8),
            rowwise_scale_inv=torch.ones(quantizer.get_scale_shape(shape, columnwise=False)),
            columnwise_data=None,
            columnwise_scale_inv=None,
            fp8_dtype=quantizer.dtype,
            quantizer=quantizer,
            is_2D_scaled=True,
        )

    def quantize(self, tensor: Any, quantizer: Any, output: Any = None, noop: Any = None) -> Any:
        """Each block's scale is a power of two. Dequantizing needs no kernel."""
        import torch
        from torch.nn import functional

        if output is None:
            output = quantizer.make_empty(tensor.shape, dtype=tensor.dtype)
        values, block, fp8 = tensor.detach().float(), quantizer.block_len, torch.float8_e4m3fn
        largest = functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0].clamp(min=1e-12)
        scales = (largest / torch.finfo(fp8).max).log2().ceil().exp2()
        each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(values), : values.shape[1]]
        output._rowwise_data.copy_((values / each).to(fp8).view(torch.uint8))
        output._rowwise_scale_inv[:, : scales.shape[1]] = scales
        return output


@before_import("transformer_engine.common")
def _skip_the_core_library(_: Any) -> None:
    os.environ[_SKIPS_LIBRARIES] = "1"


@after_import("transformer_engine.common")
def _replace_the_extension(module: Any) -> None:
    del os.environ[_SKIPS_LIBRARIES]

    def load_framework_extension(framework: str) -> None:
        if framework != "torch":
            raise ImportError(f"there is no extension for {framework}")
        sys.modules["transformer_engine_torch"] = _Extension("transformer_engine_torch")

    module.load_framework_extension = load_framework_extension


@after_import("transformer_engine.pytorch.utils")
def _choose_as_on_hopper(module: Any) -> None:
    module._get_device_compute_capability = lambda device: _HOPPER


@after_import("transformer_engine.pytorch.module.base")
def _layers_build_without_a_gpu(module: Any) -> None:
    layer = module.TransformerEngineBaseModule
    layer.__init__ = mock.patch("torch.cuda.is_available", lambda: True)(layer.__init__)
