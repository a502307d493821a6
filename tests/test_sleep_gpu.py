"""SGLang 0.4's memory saver keeps the KV cache in the weights' pool."""

import pytest
import torch

from verl_sglang_fast.receiver.sleep import Keepsakes


@pytest.mark.gpu
def test_a_cache_in_the_weights_pool_is_saved_only_if_nobody_disowns_it():
    device, pool = torch.device("cuda", 0), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        model = torch.nn.Linear(64, 64, bias=False, device=device)
        cache = torch.empty(8 << 20, dtype=torch.uint8, device=device)
    assert Keepsakes(model, device, [model.weight]).nbytes >= cache.nbytes
    assert Keepsakes(model, device, [model.weight, cache]).nbytes == 0
