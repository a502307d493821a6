"""Lets verl's own `nccl` and `delta_sharded` checkpoint engines run on the CPU, as their `custom_backend_module`.

Only the hardware is replaced: gloo stands in for NCCL, and host tensors for CuPy's and the GPU's.
"""

import importlib
import os
import sys
import tempfile
import time
from types import SimpleNamespace

import ray.util.collective  # noqa: F401  It must not find the stand-in for CuPy.
import torch
from torch.distributed import FileStore, ProcessGroupGloo

from verl_sglang_fast.portable.environment import RUN_ID
from verl_sglang_fast.portable.torch_proxy import allocate_on_host


class GlooCollective:
    """What those engines ask of `ray.util.collective`."""

    def __init__(self):
        self._groups = {}

    def is_group_initialized(self, name):
        return name in self._groups

    def init_collective_group(self, size, rank, backend, name):
        store = FileStore(os.path.join(tempfile.gettempdir(), f"collective-{os.environ[RUN_ID]}-{name}"), size)
        self._groups[name] = ProcessGroupGloo(store, rank, size)

    def barrier(self, name):
        time.sleep(1)  # the engines count on this call to last until ZeroMQ has passed on their subscriptions
        self._groups[name].barrier().wait()

    def broadcast(self, tensor, src_rank, group_name):
        self._groups[group_name].broadcast(tensor, src_rank).wait()


def _to(tensor, *args, _real=torch.Tensor.to, **kwargs):
    return _real(tensor, *("cpu" if isinstance(arg, str) and arg == "cuda" else arg for arg in args), **kwargs)


_pool = SimpleNamespace(total_bytes=lambda: 0, free_all_blocks=lambda: None)
sys.modules["cupy"] = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("asarray", "empty", "uint8", "zeros")},
    ndarray=torch.Tensor,
    get_default_memory_pool=lambda: _pool,
)
_collective = GlooCollective()
for _name in ("nccl", "delta"):
    _engine = importlib.import_module(f"verl.checkpoint_engine.{_name}_checkpoint_engine")
    _engine.collective = _collective
    allocate_on_host(_engine)
del sys.modules["cupy"]

torch.Tensor.to = _to
torch.cuda.synchronize = lambda *args: None
