"""Cut all that one rank sends into equal rounds, reading each of its bytes once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from verl_sglang_fast.layout.moves import Move, make_move, row_major, take
from verl_sglang_fast.schedule.planner import Copy

ALIGNMENT = 16
"""Bytes. The copy kernel's widest load, and a multiple of every element size."""

Uses = tuple[tuple[Copy, ...], ...]
"""For each region of a batch, the copies that one rank makes of it."""


@dataclass
class Batch:
    """Regions of the trainer rank's tensors that the same set of ranks wants, laid end to end."""

    uses: dict[int, Uses]

    @property
    def regions(self) -> list[Copy]:
        """One copy of each region; only its source side means anything."""
        return [copies[0] for copies in next(iter(self.uses.values()))]

    @property
    def nbytes(self) -> int:
        return sum(aligned(region.wire_bytes) for region in self.regions)


class Slice(NamedTuple):
    """Elements `start` to `stop` of a region, in the order of their source, staged from element `at`."""

    region: int
    start: int
    stop: int
    at: int


@dataclass
class Portion:
    """One round's part of a batch."""

    nbytes: int = 0
    slices: list[Slice] = field(default_factory=list)


def batches_for(requests: Mapping[int, list[Copy]], whole_tensors: bool = False) -> list[Batch]:
    """Group what each rank asks for by who else wants it. Engine replicas want the same regions.

    With `whole_tensors`, tensors that are split among different ranks go into different batches. The batches that
    share a tensor then run in step, and its slices fall into the same round.
    """
    wanted_by: dict[tuple[int, tuple[str, ...], Move], dict[int, list[Copy]]] = defaultdict(lambda: defaultdict(list))
    for rank, copies in sorted(requests.items()):
        for copy in copies:
            wanted_by[copy.source, copy.dtypes[:2], copy.move.flipped().footprint()][rank].append(copy)
    takers: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    if whole_tensors:
        for (source, _, _), region in wanted_by.items():
            takers[source].add(tuple(region))
    by_ranks = defaultdict(list)
    for key in sorted(wanted_by):
        region = wanted_by[key]
        by_ranks[tuple(region), frozenset(takers[key[0]])].append(region)
    return [
        Batch({rank: tuple(tuple(region[rank]) for region in regions) for rank in ranks})
        for (ranks, _), regions in by_ranks.items()
    ]


def count_rounds(nbytes: int, batches: int, bucket_bytes: int) -> int:
    """Rounds in which `nbytes`, spread over some batches, fit a bucket. Each batch's portion is rounded up."""
    room = bucket_bytes // ALIGNMENT - batches + 1
    if room < 1:
        raise ValueError(f"a bucket of {bucket_bytes} bytes is too small for {batches} batches; raise bucket_mb")
    return -(-nbytes // (room * ALIGNMENT))


def cut(batch: Batch, rounds: int) -> list[Portion]:
    """Give every round the same portion, cutting inside regions where needed.

    Filling rounds in checkpoint order instead would have one pipeline stage send while the others wait.
    """
    portions = [Portion() for _ in range(rounds)]
    portion_bytes = aligned(-(-batch.nbytes // rounds))
    position = 0
    for number, region in enumerate(batch.regions):
        itemsize = region.wire_itemsize
        numel = region.move.numel
        done = 0
        while done < numel:
            index, offset = divmod(position + done * itemsize, portion_bytes)
            count = min(numel - done, (portion_bytes - offset) // itemsize)
            portions[index].slices.append(Slice(number, done, done + count, offset // itemsize))
            portions[index].nbytes = aligned(offset + count * itemsize)
            done += count
        position += aligned(region.wire_bytes)
    return portions


def fetches(regions: list[Copy], portion: Portion) -> Iterator[Copy]:
    """From the trainer rank's tensors into a staging buffer, which is tensor number 0."""
    for piece in portion.slices:
        _, source, move, (source_dtype, wire, _) = regions[piece.region]
        for part, at, packed in _staged(move.flipped().footprint(), piece):
            dims = ((n, stride, a) for (n, a, _), stride in zip(part.dims, packed, strict=True))
            yield Copy(0, source, make_move(at, part.here, dims), (source_dtype, wire, wire))


def scatters(uses: Uses, portion: Portion) -> Iterator[Copy]:
    """From a staging buffer, which is tensor number 0, into one rollout rank's tensors."""
    for piece in portion.slices:
        for target, _, move, (_, wire, target_dtype) in uses[piece.region]:
            for part, at, packed in _staged(move.flipped(), piece):
                dims = ((n, b, stride) for (n, _, b), stride in zip(part.dims, packed, strict=True))
                yield Copy(target, 0, make_move(part.there, at, dims), (wire, wire, target_dtype))


def _staged(from_source: Move, piece: Slice) -> Iterator[tuple[Move, int, tuple[int, ...]]]:
    """Each box of a slice, with its offset and strides in the staging buffer."""
    at = piece.at
    for part in take(from_source, piece.start, piece.stop):
        yield part, at, row_major(tuple(n for n, _, _ in part.dims))
        at += part.numel


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment
