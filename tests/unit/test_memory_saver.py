"""The pools of the real memory saver's Python side. Only its library and PyTorch's pools, which need a GPU, are not."""

import subprocess
import sys

import pytest
from harness.savers import SAVERS, using_saver

REGIONS = """
import contextlib, sys
from unittest import mock
import torch
from torch_memory_saver import entrypoint, torch_memory_saver as saver
from verl_sglang_fast.glue.sglang.memory_saver import use_a_pool_for_each_tag
from verl_sglang_fast.glue.sglang.seams import MAKE_MEMORY_SAVER
from verl_sglang_fast.versions import imported_version

used = []
torch.cuda.MemPool = lambda allocator: object()
torch.cuda.use_mem_pool = lambda pool: contextlib.nullcontext(used.append(pool))
torch.cuda.current_device = lambda: 0
torch.get_device_module = lambda: torch.cuda
entrypoint.HookUtilBase = entrypoint.BinaryWrapper = mock.MagicMock()
entrypoint._TorchMemorySaverImpl._with_region_config = lambda *args, **kwargs: contextlib.nullcontext()
MAKE_MEMORY_SAVER.wrap(use_a_pool_for_each_tag)
for tag, backup in (("weights", False), ("kv_cache", False), ("weights", True), ("kv_cache", False)):
    with saver.region(tag=tag, enable_cpu_backup=backup):
        pass
print(imported_version("torch-memory-saver"), *map(used.index, used))
"""


@pytest.mark.parametrize("saver", SAVERS)
def test_the_weights_the_cache_and_a_drafts_backed_up_weights_each_have_a_pool(saver):
    with using_saver(saver):
        done = subprocess.run([sys.executable, "-c", REGIONS], capture_output=True, text=True)
    assert done.stdout.split() == [saver, "0", "1", "2", "1"], done.stderr
