"""Cut the bytes that one rank sends to another into equal rounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from verl_sglang_fast.layout.moves import make_move, row_major, take
from verl_sglang_fast.layout.planner import Copy

ALIGNMENT = 16
"""Bytes. The copy kernel's widest load, and a multiple of every element size."""


@dataclass
class Parcel:
    """One round's share of one pair's bytes. The staging buffer is tensor number 0 in both lists."""

    nbytes: int = 0
    pack: list[Copy] = field(default_factory=list)
    scatter: list[Copy] = field(default_factory=list)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def stream_bytes(copies: Iterable[Copy]) -> int:
    return sum(aligned(copy.wire_bytes) for copy in copies)


def count_rounds(nbytes: int, pairs: int, bucket_bytes: int) -> int:
    """Rounds in which `nbytes`, spread over `pairs` streams, fit a bucket. Each stream's share is rounded up."""
    room = bucket_bytes // ALIGNMENT - pairs + 1
    if room < 1:
        raise ValueError(f"a bucket of {bucket_bytes} bytes is too small for {pairs} ranks; raise bucket_mb")
    return -(-nbytes // (room * ALIGNMENT))


def cut(copies: list[Copy], rounds: int) -> list[Parcel]:
    """Give every round the same share, cutting inside moves where needed.

    Filling rounds in checkpoint order instead would have one pipeline stage send while the others wait.
    """
    parcels = [Parcel() for _ in range(rounds)]
    if not copies:
        return parcels
    share = aligned(-(-stream_bytes(copies) // rounds))
    position = 0
    for copy in copies:
        itemsize, numel, done = copy.wire_itemsize, copy.move.numel, 0
        while done < numel:
            index, offset = divmod(position + done * itemsize, share)
            count = min(numel - done, (share - offset) // itemsize)
            _stage(parcels[index], copy, done, done + count, offset // itemsize)
            parcels[index].nbytes = aligned(offset + count * itemsize)
            done += count
        position += aligned(copy.wire_bytes)
    return parcels


def _stage(parcel: Parcel, copy: Copy, start: int, stop: int, staged_at: int) -> None:
    source_dtype, wire, target_dtype = copy.dtypes
    for part in take(copy.move, start, stop):
        dims = list(zip(part.dims, row_major([n for n, _, _ in part.dims]), strict=True))
        into = make_move(staged_at, part.there, ((n, packed, b) for (n, _, b), packed in dims))
        out_of = make_move(part.here, staged_at, ((n, a, packed) for (n, a, _), packed in dims))
        parcel.pack.append(Copy(0, copy.source, into, (source_dtype, wire, wire)))
        parcel.scatter.append(Copy(copy.target, 0, out_of, (wire, wire, target_dtype)))
        staged_at += part.numel
