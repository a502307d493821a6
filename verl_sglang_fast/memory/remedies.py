"""Search for the smallest change with which a job fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def smallest_change(changes: Sequence[T], fits: Callable[[list[T]], bool]) -> list[T] | None:
    """`changes` go from cheap to dear. The result's dearest is as cheap as can be, and it has none to spare.

    One cheap change beside another is better than one dear one, such as twice the GPUs.
    """
    count = next((count for count in range(1, len(changes) + 1) if fits(list(changes[:count]))), None)
    if count is None:
        return None
    kept = list(changes[:count])
    for position in reversed(range(count - 1)):
        if fits(fewer := kept[:position] + kept[position + 1 :]):
            kept = fewer
    return kept
