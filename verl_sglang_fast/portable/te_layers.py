"""Plain-PyTorch layers with the class names, parameter names and sharding of Transformer Engine's.

Megatron-Bridge picks its mappings by those names. A test compares their parameters with those of release 2.16.1,
whose odd marks they copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig


def _parameter(
    config: TransformerConfig, shape: list[int], initialize: Callable[[Tensor], object], **marks: object
) -> nn.Parameter:
    """`marks` are the attributes by which Megatron knows how a parameter is sharded and reduced."""
    parameter = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))
    if not parameter.is_meta:
        initialize(parameter.data)
    vars(parameter).update(marks)
    return parameter


def _norm_weight(config: TransformerConfig, size: int) -> nn.Parameter:
    initialize = nn.init.zeros_ if config.layernorm_zero_centered_gamma else nn.init.ones_
    return _parameter(config, [size], initialize, sequence_parallel=config.sequence_parallel)


def _norm_bias(config: TransformerConfig, size: int) -> nn.Parameter | None:
    if config.normalization == "RMSNorm":
        return None
    return _parameter(config, [size], nn.init.zeros_, sequence_parallel=config.sequence_parallel)


def _normalize(config: TransformerConfig, hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    scale = weight + 1 if config.layernorm_zero_centered_gamma else weight
    if bias is None:
        return functional.rms_norm(hidden, scale.shape, scale, eps)
    return functional.layer_norm(hidden, scale.shape, scale, bias, eps)


class TENorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        self.weight = _norm_weight(config, hidden_size)
        self.bias = _norm_bias(config, hidden_size)
        self._config = config
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return _normalize(self._config, hidden, self.weight, self.bias, self.eps)


class TEColumnParallelLinear(ColumnParallelLinear):
    pass


class TERowParallelLinear(RowParallelLinear):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.explicit_expert_comm:  # Megatron then hides the kind of layer from Transformer Engine
            self.weight.partition_dim = 0


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **kwargs: object) -> None:
        super().__init__(input_size, output_size, config=config, **kwargs)
        self.layer_norm_weight = _norm_weight(config, input_size)
        self.layer_norm_bias = _norm_bias(config, input_size)
        for name in ("weight", "bias"):  # the norm comes first in an export
            self._parameters[name] = self._parameters.pop(name)

    def forward(self, hidden: Tensor, **kwargs: object) -> tuple[Tensor, Tensor | None]:
        norm = self.layer_norm_weight, self.layer_norm_bias, self.config.layernorm_epsilon
        return super().forward(_normalize(self.config, hidden, *norm), **kwargs)


class TELinear(nn.Module):
    """MLA's down projections, which every tensor-parallel rank holds whole."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str,
        config: TransformerConfig,
        init_method: Callable[[Tensor], object],
        **_: object,
    ) -> None:
        super().__init__()
        if parallel_mode != "duplicated":
            raise NotImplementedError(f"there is no stand-in for a {parallel_mode} TELinear")
        self.parallel_mode = parallel_mode
        self.config = config
        self.in_features = input_size
        self.out_features = output_size
        marks = {"sequence_parallel": config.sequence_parallel, "tensor_model_parallel": False, "allreduce": True}
        self.weight = _parameter(config, [output_size, input_size], init_method, partition_dim=0, **marks)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return functional.linear(hidden, self.weight), None


class _GroupedLinear(nn.Module):
    sharded_axis: int
    marks_weights_as_sharded = False
    """Release 2.16 does not, even where they are."""

    def __init__(
        self,
        experts: int,
        inputs: int,
        outputs: int,
        *,
        config: TransformerConfig,
        init_method: Callable[[Tensor], object],
        bias: bool,
        **_: object,
    ) -> None:
        super().__init__()
        self._biased = bias
        shape = [outputs, inputs]
        shape[self.sharded_axis] //= config.expert_tensor_parallel_size
        self.config = config
        self.num_gemms = experts
        self.out_features, self.in_features = shape
        allreduce = config.expert_model_parallel_size == 1
        marks = {"allreduce": allreduce, "tensor_model_parallel": self.marks_weights_as_sharded}
        if self.marks_weights_as_sharded or config.expert_model_parallel_size * config.expert_tensor_parallel_size > 1:
            marks.update(partition_dim=self.sharded_axis, partition_stride=1)
        for expert in range(experts):
            setattr(self, f"weight{expert}", _parameter(config, shape, init_method, **marks))
            if bias:
                setattr(self, f"bias{expert}", _parameter(config, shape[:1], nn.init.zeros_, allreduce=allreduce))

    def forward(self, hidden: Tensor, tokens_per_expert: list[int]) -> tuple[Tensor, None]:
        if self._biased:
            raise NotImplementedError("without Transformer Engine, experts with biases cannot run")
        return torch.cat(list(map(functional.linear, hidden.split(tokens_per_expert), self.parameters()))), None


class TEColumnParallelGroupedLinear(_GroupedLinear):
    sharded_axis = 0


class TERowParallelGroupedLinear(_GroupedLinear):
    sharded_axis = 1


class TEDotProductAttention(nn.Module):
    """Causal attention over right-padded or packed sequences."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: object) -> None:
        super().__init__()
        self._config = config
        self._scale = softmax_scale
        if getattr(config, "softmax_type", None) == "learnable":  # megatron-core 0.12 has no such setting
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = _parameter(config, [heads], nn.init.zeros_)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        packed_seq_params: PackedSeqParams | None = None,
        **_: object,
    ) -> Tensor:
        if self._config.context_parallel_size > 1:
            raise NotImplementedError("without Transformer Engine, context-parallel attention cannot run")
        if hasattr(self, "softmax_offset"):
            raise NotImplementedError("without Transformer Engine, attention with sinks cannot run")
        if packed_seq_params is None:
            return self._attend(query, key, value)
        bounds = packed_seq_params.cu_seqlens_q_padded
        lengths = (packed_seq_params.cu_seqlens_q if bounds is None else bounds).diff().tolist()
        return torch.cat(list(map(self._attend, query.split(lengths), key.split(lengths), value.split(lengths))))

    def _attend(self, *inputs: Tensor) -> Tensor:
        """From [sequence, ..., heads, width] to [sequence, ..., heads * width]."""
        query, key, value = (tensor.movedim(0, -2) for tensor in inputs)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=self._scale, enable_gqa=True
        )
        return mixed.movedim(-2, 0).flatten(-2)
