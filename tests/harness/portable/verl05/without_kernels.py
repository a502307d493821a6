"""Let a module be imported although the libraries of GPU kernels that it names are not installed."""

from __future__ import annotations

import builtins
from typing import Any

_LIBRARIES = ("apex", "flash_attn", "sgl_kernel", "vllm")


class _WithoutKernels:
    """A module keeps any name that it has defined: without a GPU, SGLang would replace its own layers with vLLM's."""

    def __init__(self, importer: Any) -> None:
        self._importer = importer

    def __getattr__(self, name: str) -> Any:
        def absent_kernel(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"the kernel {name} needs a GPU")

        return getattr(self._importer, name, absent_kernel)


def importable_without_kernels(module: Any) -> None:
    def import_or_pretend(name: str, *args: Any, **kwargs: Any) -> Any:
        absent = name.partition(".")[0] in _LIBRARIES
        return _WithoutKernels(module) if absent else builtins.__import__(name, *args, **kwargs)

    module.__builtins__ = vars(builtins) | {"__import__": import_or_pretend}
