"""What the oracle compares. It is written apart from the package's own walk, so as not to share its blind spots."""

import torch


def tensors_of(model):
    found = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    for prefix, module in model.named_modules():
        found |= {f"{prefix}.{name}": value for name, value in vars(module).items() if torch.is_tensor(value)}
    return found


def bits(tensor):
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().clone()
