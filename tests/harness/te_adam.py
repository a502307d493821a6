"""Stand-ins for the kernels under Transformer Engine's own `FusedAdam`. They use all of its state, as the real do."""

import torch
from megatron.core import utils
from megatron.core.optimizer import clip_grads


def _adam(chunk, overflow, lists, lr, beta1, beta2, eps, *_):
    for gradient, parameter, mean, variance, *master in zip(*lists, strict=True):
        mean.lerp_(gradient.to(mean.dtype), 1 - beta1)
        variance.lerp_(gradient.square().to(variance.dtype), 1 - beta2)
        change = lr * mean.float() / (variance.float().sqrt() + eps)
        if not master:
            parameter.sub_(change)
        elif master[0].dtype == torch.int16:  # the low halves of fp32 numbers whose high halves are the parameter
            halves = torch.stack([master[0], parameter.view(torch.int16)], -1)
            halves.view(torch.float32).sub_(change[..., None])
            master[0].copy_(halves[..., 0])
            parameter.view(torch.int16).copy_(halves[..., 1])
        else:
            parameter.copy_(master[0].sub_(change))


def install():
    import transformer_engine_torch as extension

    extension.multi_tensor_adam = extension.multi_tensor_adam_param_remainder = _adam
    clip_grads.l2_norm_impl = utils.local_multi_tensor_l2_norm
    clip_grads.multi_tensor_scale_impl = utils.local_multi_tensor_scale
    clip_grads.multi_tensor_scale_tensor_impl = None
