"""The Triton kernels that make a delta. Each program takes one strip."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_sglang_fast.kernels import delta_format

# A kernel can read only those globals that are constexpr.
_LINE = tl.constexpr(delta_format.LINE)
_LINES = tl.constexpr(delta_format.LINES)
_SIZE = tl.constexpr(delta_format.SIZE)
_CHECKSUM = tl.constexpr(delta_format.CHECKSUM)
_ALIGNMENT = tl.constexpr(delta_format.RECORD_ALIGNMENT)
_WHOLE = tl.constexpr(delta_format.WHOLE)


def launch_measure(new: Tensor, old: Tensor, strips: Tensor, headers: Tensor, whole: bool) -> Tensor:
    changed = torch.empty(len(strips), dtype=torch.int32, device=new.device)
    factors = delta_format.factors_on(new.device)
    _measure_kernel[(len(strips),)](_words(new), _words(old), strips, factors, headers, changed, ALL_WHOLE=whole)
    return changed.sum()


def launch_pack(new: Tensor, old: Tensor, strips: Tensor, headers: Tensor, starts: Tensor, records: Tensor) -> None:
    _pack_kernel[(len(strips),)](_words(new), _words(old), strips, headers, starts, records)


def _words(buffer: Tensor) -> Tensor:
    return buffer.view(torch.int16)


@triton.jit
def _measure_kernel(
    new: tl.tensor,
    old: tl.tensor,
    strips: tl.tensor,
    factors: tl.tensor,
    headers: tl.tensor,
    changed: tl.tensor,
    ALL_WHOLE: tl.constexpr,
) -> None:
    strip = tl.program_id(0).to(tl.int64)
    places, length, words, differs = _compare(new, old, strips, strip)
    counts = tl.sum(differs.to(tl.int32), 1)
    total = tl.sum(counts)
    tl.store(changed + strip, total)
    if ALL_WHOLE:
        tl.store(headers + 2 * strip + _SIZE, 2 * length + _WHOLE)
        tl.store(headers + 2 * strip + _CHECKSUM, 0)
    else:
        size = tl.where(total > 0, (_LINES + 3 * total + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT, 0)
        whole = (size >= 2 * length) | (tl.max(counts) == _LINE)
        tl.store(headers + 2 * strip + _SIZE, tl.where(whole, 2 * length + _WHOLE, size))
        by_line = tl.sum((words.to(tl.int32) & 0xFFFF) * tl.load(factors + places), 1)
        tl.store(headers + 2 * strip + _CHECKSUM, tl.sum(by_line.to(tl.int64)).to(tl.int32))


@triton.jit
def _pack_kernel(
    new: tl.tensor, old: tl.tensor, strips: tl.tensor, headers: tl.tensor, starts: tl.tensor, records: tl.tensor
) -> None:
    strip = tl.program_id(0).to(tl.int64)
    size = tl.load(headers + 2 * strip + _SIZE)
    if size != 0:
        record = records + tl.load(starts + strip)
        places, length, words, differs = _compare(new, old, strips, strip)
        if (size & _WHOLE) != 0:
            tl.store(record.to(tl.pointer_type(tl.int16)) + places, words, mask=places < length)
        else:
            ones = differs.to(tl.int32)
            counts = tl.sum(ones, 1)
            entries = (tl.cumsum(counts, 0) - counts)[:, None] + tl.cumsum(ones, 1) - 1
            tl.store(record + tl.arange(0, _LINES), counts.to(tl.uint8))
            tl.store((record + _LINES).to(tl.pointer_type(tl.int16)) + entries, words, mask=differs)
            tl.store(record + _LINES + 2 * tl.sum(counts) + entries, (places % _LINE).to(tl.uint8), mask=differs)


@triton.jit
def _compare(
    new: tl.tensor, old: tl.tensor, strips: tl.tensor, strip: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A strip starts and ends at a multiple of 16 bytes, so it is read in the widest loads."""
    first = tl.multiple_of(tl.load(strips + 2 * strip) // 2, 8)
    length = tl.multiple_of(tl.load(strips + 2 * strip + 1).to(tl.int32) // 2, 8)
    places = tl.arange(0, _LINES)[:, None] * _LINE + tl.arange(0, _LINE)[None, :]
    words = tl.load(new + first + places, mask=places < length, other=0)
    return places, length, words, words != tl.load(old + first + places, mask=places < length, other=0)
