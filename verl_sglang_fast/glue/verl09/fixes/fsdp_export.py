"""Have verl's FSDP trainers export each tensor under the name, and in the form, that the model's files give it.

transformers 5 renames and fuses experts as it loads them, and SGLang passes over names that it does not know. verl
undoes that for some families, and not at all with merged LoRA.
See https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/engine/fsdp/transformer_impl.py#L1014
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

from torch import Tensor, nn

from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.weight_files import Header


class PublishedForm:
    def __init__(self, module: nn.Module, model_type: str, published: dict[str, Header]) -> None:
        """`published` is empty if the model's files are in another format than safetensors."""
        self._module = module
        self._model_type = model_type
        self._published = published
        self._replaces_verls = bool(published) and seams.UNFUSE_EXPERTS.exists
        self._verls_unfuse = seams.UNFUSE_EXPERTS.get() if self._replaces_verls else _unchanged

    def in_place_of_verls_conversion(self) -> AbstractContextManager[object]:
        return seams.UNFUSE_EXPERTS.replaced(self.convert) if self._replaces_verls else nullcontext()

    def convert(self, weights: Weights, *_: object) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if not self._published:
                yield name, tensor
            elif name in self._published:
                yield name, _as_in_files(tensor, self._published[name])
            else:
                verls = self._verls_unfuse([(name, tensor)], self._model_type)
                yield from _convert(self._module, self._published, verls, name, tensor)


def _as_in_files(tensor: Tensor, header: Header) -> Tensor:
    """transformers turns some stacks of experts over as it loads them, and tells by their shape alone."""
    if tensor.dim() == 3 and tensor.shape != header.shape and tensor.mT.shape == header.shape:
        return tensor.mT.contiguous()
    return tensor


def _convert(module: nn.Module, published: dict[str, Header], verls: Weights, name: str, tensor: Tensor) -> Weights:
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
