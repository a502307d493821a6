"""SGLang's loaders for single parameters, each given `rows` rows for a parameter of twelve."""

from unittest import mock

import torch
from sglang.srt.layers.attention.mamba.mamba import mamba_v2_sharded_weight_loader
from sglang.srt.layers.linear import ColumnParallelLinear
from sglang.srt.model_loader import weight_utils


class Loaders:
    def linear(self, rows):
        layer = ColumnParallelLinear(2, 12, bias=False, tp_rank=0, tp_size=1)
        layer.weight_loader(layer.weight, torch.ones(rows, 2))
        return layer.weight.min().item()

    def convolution(self, rows):
        weight = torch.zeros(12, 1, 2)
        mamba_v2_sharded_weight_loader([(4, 0, False)] * 3, tp_size=1, tp_rank=0)(weight, torch.ones(rows, 1, 2))
        return weight.min().item()

    def vector(self, rows):
        weight, one_rank = torch.zeros(12), {"get_tensor_model_parallel_world_size": lambda: 1}
        with mock.patch.multiple(weight_utils, get_attention_tp_rank=lambda: 0, **one_rank):
            weight_utils.sharded_weight_loader(0)(weight, torch.ones(rows))
        return weight.min().item()
