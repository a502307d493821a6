"""Have verl's FSDP trainers export each tensor under the name, and in the form, that the model's files give it.

transformers 5 renames and fuses experts as it loads them, and SGLang passes over names that it does not know. verl
undoes that for some families, and not at all with merged LoRA.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from verl_sglang_fast.integrations.seam import Function
from verl_sglang_fast.integrations.verl.v09 import seams
from verl_sglang_fast.layout.trace import Weights
from verl_sglang_fast.weight_files import Header, read_headers


def export_as_published(trainer: Any) -> None:
    published = read_headers(Path(trainer.model_config.local_path))
    if not published:  # it is in another format than safetensors
        return
    verls_export = functools.partial(type(trainer).get_per_tensor_param, trainer)
    verls_unfuse = seams.UNFUSE_EXPERTS.get() if seams.UNFUSE_EXPERTS.exists else _unchanged
    model_type = trainer.model_config.hf_config.model_type

    def as_published(weights: Weights, *_: object) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if name in published:
                yield name, _as_in_files(tensor, published[name])
            else:
                yield from _convert(trainer.module, published, verls_unfuse([(name, tensor)], model_type), name, tensor)

    def get_per_tensor_param(*args: Any, **kwargs: Any) -> tuple[Weights, Any]:
        with seams.UNFUSE_EXPERTS.replaced(as_published) if seams.UNFUSE_EXPERTS.exists else nullcontext():
            weights, peft_config = verls_export(*args, **kwargs)
        return (weights if peft_config else as_published(weights)), peft_config

    trainer.get_per_tensor_param = get_per_tensor_param


def _as_in_files(tensor: Tensor, header: Header) -> Tensor:
    """transformers turns some stacks of experts over as it loads them, and tells by their shape alone."""
    if tensor.dim() == 3 and tensor.shape != header.shape and tensor.mT.shape == header.shape:
        return tensor.mT.contiguous()
    return tensor


def _convert(module: Any, published: dict[str, Header], verls: Weights, name: str, tensor: Tensor) -> Weights:
    """verl's form comes first, since it makes one expert at a time. It also stands if no form is the published one."""
    verls = iter(verls)
    first = next(verls)
    if first[0] not in published:
        revert: Function = seams.REVERT_CONVERSION.get()
        # Where the files join several of the model's tensors, one alone raises or gives too small a result.
        with suppress(KeyError, ValueError, IndexError):
            reverted = revert(getattr(module, "_fsdp_wrapped_module", module), {name: tensor})
            if all(published[key].shape == part.shape for key, part in reverted.items()):
                return list(reverted.items())
    return itertools.chain([first], verls)


def _unchanged(weights: Weights, *_: object) -> Weights:
    return weights
