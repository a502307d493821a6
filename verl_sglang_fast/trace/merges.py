"""The tracer of an export, which also follows the three operations that merge LoRA into a weight."""

from __future__ import annotations

from types import NotImplementedType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from verl_sglang_fast.layout.merges import MERGE_DTYPE, Merge, Product, refers_to
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Opaque, Piece, Ref
from verl_sglang_fast.trace.tracer import Tracer, aten


class MergeTracer(Tracer):
    """A product is `Opaque` to everything but a sum with a base. All ranks see each merge, so they name it alike."""

    def __init__(self) -> None:
        super().__init__(gaps_are_remote=True)
        self.merges: dict[str, Merge] = {}
        self._products: WeakKeyDictionary[torch.UntypedStorage, Product] = WeakKeyDictionary()
        self._rules |= {aten.mm: self._multiply, aten.mul: self._scale, aten.add: self._merge}

    def _write(self, tensor: Tensor, pieces: list[Piece]) -> None:
        self._products.pop(tensor.untyped_storage(), None)
        super()._write(tensor, pieces)

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor | NotImplementedType:
        if not all(factor.dtype == torch.float32 and factor.is_contiguous() for factor in (left, right)):
            return NotImplemented  # cuBLAS picks its kernel, and so its order of summation, by the strides too
        return self._holding(Product(len(left), len(right), right.shape[1], self.read(left), self.read(right)))

    def _scale(self, tensor: object, scale: object) -> Tensor | NotImplementedType:
        product = self._product_in(tensor)
        if product is None or product.scale != 1 or not isinstance(scale, int | float):
            return NotImplemented
        return self._holding(product._replace(scale=scale))

    def _merge(self, base: object, addend: object, alpha: float = 1) -> Tensor | NotImplementedType:
        product = self._product_in(addend)
        if product is None or alpha != 1 or not isinstance(base, Tensor):
            return NotImplemented
        if (base.shape, base.dtype) != ((product.rows, product.columns), torch.float32):
            return NotImplemented
        merge = Merge(self.read(base), product)
        if any(refers_to(piece, self.merges) for piece in (*merge.base, *product.left, *product.right)):
            self.blind_spot = "a weight that has had a product added is used in another such sum"
            return NotImplemented
        name = f"<merge {len(self.merges)}>"
        self.merges[name] = merge
        merged = Ref(name, (MERGE_DTYPE,))
        places = (make_move(move.here, move.here, ((n, a, a) for n, a, _ in move.dims)) for _, move in merge.base)
        result = self._new(base.shape, base.dtype)
        self._write(result, [Piece(merged, place) for place in places])
        return self._laid_out_as_by(aten.add, result, base, addend)

    def _holding(self, product: Product) -> Tensor:
        result = self._new((product.rows, product.columns), torch.float32)
        self.declare(result, Opaque(str(aten.mm.default)))
        self._products[result.untyped_storage()] = product
        return result

    def _product_in(self, tensor: object) -> Product | None:
        """Only if the tensor is all of one, as it was made."""
        if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32 or not tensor.is_contiguous():
            return None
        product = self._products.get(tensor.untyped_storage())
        return product if product and tensor.shape == (product.rows, product.columns) else None
