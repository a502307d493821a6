"""As an `external_lib`, this hides the actor's projections in a tensor subclass, as quantizing them would."""

import torch
from torch.utils._pytree import tree_map_only

from verl_sglang_fast.glue.verl05.manager import FastMegatronSGLangShardingManager


class Wrapped(torch.Tensor):
    """It has no storage of its own, and its inner tensor is a view of Megatron's buffer."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapped = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapped.inner = inner
        return wrapped

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        return function(*tree_map_only(cls, cls.read, args), **(kwargs or {}))

    def read(self):
        assert self.inner.untyped_storage().nbytes(), "the parameter was read while it was offloaded"
        return self.inner


_initialize = FastMegatronSGLangShardingManager.__init__


def _wrap_and_initialize(manager, *, actor_module, **kwargs):
    for chunk in actor_module:
        for name, layer in chunk.named_modules():
            if name.endswith("linear_proj"):
                layer.weight = torch.nn.Parameter(Wrapped(layer.weight.data))
    _initialize(manager, actor_module=actor_module, **kwargs)


FastMegatronSGLangShardingManager.__init__ = _wrap_and_initialize
