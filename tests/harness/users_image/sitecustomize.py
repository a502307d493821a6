"""With this folder and the overlay on PYTHONPATH, the GPU libraries of verl's image can be imported, and cannot run."""

import importlib.machinery
import sys
from types import ModuleType

import harness.portable.cpu_te  # noqa: F401


class Kernels(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} needs a GPU")

        return type(name, (), {"__init__": kernel}) if name[0].isupper() else kernel


class Libraries:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in (
            "apex",
            "amp_C",
            "flash_attn",
            "flash_attn_2_cuda",
            "fused_weight_gradient_mlp_cuda",
        ):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Kernels(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Libraries())
