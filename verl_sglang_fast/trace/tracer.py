"""A dry run of PyTorch code that records where tracked bytes go, and reads, writes and sends none of them.

Where two writes overlap, the later one wins.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from types import NotImplementedType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from verl_sglang_fast.layout.dtypes import CASTABLE, dtype_name
from verl_sglang_fast.layout.elementwise import Arithmetic, addition
from verl_sglang_fast.layout.moves import Move, make_move, row_major
from verl_sglang_fast.layout.provenance import Fill, Opaque, Origin, Piece, Provenance
from verl_sglang_fast.trace.operations import is_composite, takes_only_a_shape, tensors_in, written_arguments
from verl_sglang_fast.trace.outside import OutsideUse
from verl_sglang_fast.trace.state import is_plain
from verl_sglang_fast.trace.value_reads import depends_on_values

aten = torch.ops.aten
functional = torch.ops._c10d_functional
_ARITHMETIC = {getattr(aten, name + suffix): name for name in ("add", "sub", "exp", "neg") for suffix in ("", "_")}
_CHANNELS_LAST_DIMS = 4


@dataclass
class Buffer:
    """What the tracer knows of one storage. Offsets count elements of `dtype`."""

    dtype: torch.dtype
    contents: Provenance = field(default_factory=Provenance)
    old_values_used: bool = False
    """Some operation read a part that nothing had written."""
    written: bool = False


class Tracer(TorchDispatchMode):
    """While this mode is active, operations on tracked tensors update their `Buffer` instead of running.

    Their results are meta tensors. An operation that is not understood makes its result `Opaque`
    rather than raising, so that ranks stay in step with each other's collectives.
    """

    def __init__(self, gaps_are_remote: bool) -> None:
        """`gaps_are_remote`: unwritten memory stands for another rank's shard, not for old values."""
        super().__init__()
        self._gaps_are_remote = gaps_are_remote
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self.blind_spot: str | None = None
        """Set when the run may differ from a real one, which voids the whole trace."""
        self.outside = OutsideUse()
        self._rules: dict[OpOverloadPacket, Callable[..., object]] = {
            aten.copy_: self._copy,
            aten.clone: self._clone,
            aten._to_copy: self._clone,
            aten._unsafe_view: lambda tensor, shape: tensor.view(shape),
            aten.empty_like: self._new_like,
            aten.new_empty: lambda tensor, shape, dtype=None, **_: self._new(shape, dtype or tensor.dtype),
            aten.fill_: self._fill,
            aten.zero_: lambda tensor: self._fill(tensor, 0),
            aten.cat: self._cat,
            aten.stack: self._stack,
            aten.index: self._index,
            aten.constant_pad_nd: self._pad,
            functional.all_gather_into_tensor: self._gathered,
            functional.wait_tensor: lambda tensor: tensor,
        }
        if hasattr(functional, "_wrap_tensor_autograd"):  # PyTorch 2.7 lacks it
            self._rules[functional._wrap_tensor_autograd] = lambda tensor: tensor

    def track(self, tensor: Tensor) -> Buffer:
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            self._buffers[storage] = Buffer(tensor.dtype)
        return self._buffers[storage]

    def tracks(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._buffers

    def declare(self, tensor: Tensor, origin: Origin) -> None:
        """Say that `tensor` holds `origin`, at the same strides."""
        self._write(tensor, [Piece(origin, _region(tensor, tensor.stride()))])

    def read(self, tensor: Tensor) -> list[Piece]:
        """What `tensor` holds, by its row-major index."""
        return self._read(tensor, 0, row_major(tensor.shape))

    def note_value_read(self, operation: str, tensor: Tensor) -> bool:
        """For a read that does not pass through the dispatcher. Returns whether the tensor is tracked."""
        if not self.tracks(tensor):
            self.outside.note_read(tensor)
            return False
        self.blind_spot = depends_on_values(operation)
        return True

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Collection[type[Tensor]],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if FakeTensor in types:  # DTensor works out shapes with these
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a wrapper such as DTensor comes back here as plain operations
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if op.namespace == "c10d":
            return self._collective(op, args, kwargs, inputs)
        if not any(map(self.tracks, inputs)):
            return self._run_untracked(op, args, kwargs, inputs)
        step = self._as_step(op, args, kwargs)
        if step:
            if "out" in kwargs:
                return self._compute(step, self._copy(kwargs["out"], args[0]))
            return self._compute(step, args[0] if op._schema.is_mutable else self._clone(args[0]))
        rule = self._rules.get(op.overloadpacket)
        result = NotImplemented if rule is None or "out" in kwargs else rule(*args, **kwargs)
        return self._opaque(op, args, kwargs) if result is NotImplemented else result

    def _run_untracked(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object], inputs: list[Tensor]
    ) -> object:
        for tensor in inputs:
            self.outside.note_read(tensor)
        if op._schema.is_mutable:
            for tensor in written_arguments(op, args, kwargs):
                self.outside.note_write(tensor, for_real=True)
        result = op(*args, **kwargs)
        self.outside.note_results(filter(is_plain, tensors_in(result)))
        return result

    def _read(self, tensor: Tensor, offset: int, strides: Iterable[int]) -> list[Piece]:
        """What `tensor` holds, placed where a tensor of its shape with this offset and these strides lies."""
        if tensor.numel() == 0:
            return []
        region = _region(tensor, strides, offset)

        def opaque(reason: str, keeps_old: bool = False) -> list[Piece]:
            return [Piece(Opaque(reason, keeps_old), region.flipped())]

        if not self.tracks(tensor):
            return opaque("a tensor that is not one of the weights")
        buffer = self.track(tensor)
        if buffer.dtype != tensor.dtype or any(stride == 0 for _, stride, _ in region.dims):
            buffer.old_values_used = True
            return opaque("a broadcast" if buffer.dtype == tensor.dtype else "a view as another data type")
        pieces = buffer.contents.read(region)
        if not self._gaps_are_remote and sum(piece.move.numel for piece in pieces) < tensor.numel():
            buffer.old_values_used = True
            return opaque("values that the engine held before", keeps_old=True)
        return pieces

    def _write(self, tensor: Tensor, pieces: list[Piece]) -> None:
        if not self.tracks(tensor):
            self.outside.note_write(tensor, for_real=False)
        buffer = self.track(tensor)
        if tensor.numel() == 0:
            return
        buffer.written = True
        if buffer.dtype != tensor.dtype:
            self.blind_spot = "memory is written through a view as another data type"
            return
        buffer.contents.erase(_region(tensor, tensor.stride()))
        for piece in pieces:
            buffer.contents.add(piece)

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self.track(tensor)
        return tensor

    def _new_like(
        self,
        tensor: Tensor,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
        **_: object,
    ) -> Tensor:
        """PyTorch keeps the order of the strides, as of a transposed tensor."""
        if tensor.is_contiguous() and memory_format in (None, torch.contiguous_format, torch.preserve_format):
            return self._new(tensor.shape, dtype or tensor.dtype)
        like = torch.empty_like(_meta_twin(tensor), dtype=dtype, memory_format=memory_format or torch.preserve_format)
        self.track(like)
        return like

    def _laid_out_as_by(self, op: Callable[..., Tensor], result: Tensor, *args: object) -> Tensor:
        """For a contiguous result of `op`, which gives other strides for some inputs that are not contiguous."""
        if all(tensor.is_contiguous() for tensor in tensors_in(args)):
            return result
        real = op(*tree_map_only(Tensor, _meta_twin, args))
        return result if real.is_contiguous() else self._copy(real, result)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if source.shape != target.shape:
            source = source.expand(target.shape)
        pieces = self._read(source, int(target.storage_offset()), target.stride())
        if source.dtype != target.dtype:
            pieces = [Piece(_after(origin, dtype_name(target.dtype)), move) for origin, move in pieces]
        self._write(target, pieces)
        return target

    def _clone(self, tensor: Tensor, **options: Any) -> Tensor:
        return self._copy(self._new_like(tensor, **options), tensor)

    def _fill(self, tensor: Tensor, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return self._copy(tensor, value)
        self.declare(tensor, Fill(float(value), (dtype_name(tensor.dtype),)))
        return tensor

    def _cat(self, parts: list[Tensor], dim: int = 0) -> Tensor | NotImplementedType:
        if len({(part.dtype, part.dim()) for part in parts}) > 1:
            return NotImplemented
        sizes = [part.shape[dim] for part in parts]
        shape = list(parts[0].shape)
        shape[dim] = sum(sizes)
        result = self._new(shape, parts[0].dtype)
        for target, part in zip(result.split(sizes, dim), parts, strict=True):
            self._copy(target, part)
        return result if len(shape) < _CHANNELS_LAST_DIMS else self._laid_out_as_by(aten.cat, result, parts, dim)

    def _stack(self, parts: list[Tensor], dim: int = 0) -> Tensor | NotImplementedType:
        return self._cat([part.unsqueeze(dim) for part in parts], dim)

    def _index(self, tensor: Tensor, indices: list[Tensor | None]) -> Tensor | NotImplementedType:
        """Rows picked by a constant list, which is how fused QKV weights are taken apart."""
        rows = indices[0]
        if len(indices) > 1 or rows is None or self.tracks(rows) or rows.dim() != 1 or rows.dtype != torch.int64:
            return NotImplemented
        if rows.numel() == 0:
            return self._new((0, *tensor.shape[1:]), tensor.dtype)
        self.outside.note_read(rows)
        result = self._stack([tensor[row] for row in rows.tolist()])
        return self._laid_out_as_by(aten.index, result, tensor, indices)

    def _pad(self, tensor: Tensor, padding: list[int], value: float = 0) -> Tensor | NotImplementedType:
        if min(padding) < 0:
            return NotImplemented
        shape = list(tensor.shape)
        inside = [slice(None)] * tensor.dim()
        for axis, before, after in zip(range(tensor.dim() - 1, -1, -1), padding[::2], padding[1::2], strict=False):
            inside[axis] = slice(before, before + shape[axis])
            shape[axis] += before + after
        result = self._fill(self._new(shape, tensor.dtype), value)
        self._copy(result[tuple(inside)], tensor)
        return self._laid_out_as_by(aten.constant_pad_nd, result, tensor, padding)

    def _as_step(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Arithmetic | None:
        """The operation as arithmetic that the engine can repeat bit for bit, if it is that."""
        name = _ARITHMETIC.get(op.overloadpacket)
        if name is None or len(args) > 2 or kwargs.get("alpha", 1) != 1:
            return None
        tensor = args[0]
        in_trainer = self._gaps_are_remote
        if not isinstance(tensor, Tensor) or dtype_name(tensor.dtype) not in CASTABLE:
            return None
        out = kwargs.get("out", tensor)
        if (out.dtype, out.shape) != (tensor.dtype, tensor.shape):
            return None  # it would be rounded at another point, or resized
        if in_trainer and op._schema.is_mutable and not tensor.is_meta:
            return None  # it may change the trainer's own weights, which no replay would
        if name == "exp":
            return None if in_trainer else Arithmetic("exp")  # its last bit differs between devices
        if name == "neg":
            return Arithmetic("neg")
        if isinstance(args[1], Tensor):
            return None
        return addition(args[1] if name == "add" else -args[1], tensor.dtype)

    def _compute(self, step: Arithmetic, tensor: Tensor) -> Tensor:
        pieces = self._read(tensor, int(tensor.storage_offset()), tensor.stride())
        self._write(tensor, [Piece(_after(origin, step, dtype_name(tensor.dtype)), move) for origin, move in pieces])
        return tensor

    def _gathered(self, shard: Tensor, group_size: int, group_name: dist.distributed_c10d.GroupName) -> Tensor:
        """DTensor's all-gather. The other ranks' shards are gaps."""
        rank = dist.distributed_c10d._resolve_process_group(group_name).rank()
        result = self._new((group_size * len(shard), *shard.shape[1:]), shard.dtype)
        self._copy(result.narrow(0, rank * len(shard), len(shard)), shard)
        return result

    def _opaque(self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
        operands = [] if takes_only_a_shape(op) else tensors_in((args, {**kwargs, "out": None}))
        origins = [piece.origin for tensor in operands for piece in self.read(tensor)]
        keeps_old = any(isinstance(origin, Opaque) and origin.keeps_old for origin in origins)
        if torch.Tag.data_dependent_output in op.tags:
            self.blind_spot = depends_on_values(op)
            return False
        result = op(*tree_map_only(Tensor, _meta_twin, args), **tree_map_only(Tensor, _meta_twin, _on_meta(kwargs)))
        written = written_arguments(op, args, kwargs)
        for tensor in written or tensors_in(result):
            self.declare(tensor, Opaque(str(op), keeps_old))
        return written[0] if written and isinstance(result, Tensor) else result

    def _collective(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, object], inputs: list[Tensor]
    ) -> object:
        """Keep this rank's own share of the result, and leave the other ranks' shares as gaps."""
        # Every rank of the group must choose alike here, and only the data type is the same on all of them.
        if not any(tensor.is_floating_point() for tensor in inputs):
            if any(tensor.is_meta or self.tracks(tensor) for tensor in inputs):
                self.blind_spot = f"{op} carries integer weights"
                args = tree_map_only(Tensor, _scratch_twin, args)
            return op(*args, **kwargs)  # pickled metadata really travels

        named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
        rank = dist.ProcessGroup.unbox(named["process_group"]).rank()
        outputs = tensors_in(args[0])
        name = op.overloadpacket.__name__
        if name in ("allgather_", "_allgather_base_"):
            source = tensors_in(args[1])[0]
            mine = self._clone(source)  # the input may be part of the output
            for output in outputs:
                self._write(output, [])
            shares = outputs if name == "allgather_" else outputs[0].view(-1, *source.shape)
            self._copy(shares[rank], mine)
        elif name == "broadcast_":
            if rank != named["root_rank"]:
                self._write(outputs[0], [])
        else:
            for output in outputs:
                self.declare(output, Opaque(str(op)))
        work = _finished_work().boxed()
        return (args[0], work) if len(op._schema.returns) == 2 else work


def _finished_work() -> dist.Work:
    c10d: Any = torch._C._distributed_c10d
    if hasattr(c10d, "FakeWork"):  # PyTorch 2.6 lacks it
        return c10d.FakeWork()
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return c10d._create_work_from_future(future)


def _region(tensor: Tensor, strides: Iterable[int], offset: int = 0) -> Move:
    """From the tensor's storage to a buffer in which it has the given strides and offset."""
    return make_move(int(tensor.storage_offset()), offset, zip(tensor.shape, tensor.stride(), strides, strict=True))


def _after(origin: Origin, *steps: str | Arithmetic) -> Origin:
    return origin if isinstance(origin, Opaque) else replace(origin, steps=(*origin.steps, *steps))


def _meta_twin(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _scratch_twin(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cuda" if torch.cuda.is_available() else "cpu")


def _on_meta(kwargs: dict[str, object]) -> dict[str, object]:
    return {**kwargs, "device": torch.device("meta")} if "device" in kwargs else kwargs
