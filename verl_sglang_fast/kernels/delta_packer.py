"""Make a delta from new and old bytes: with Triton's kernels on a GPU, and with their twins on the CPU."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_sglang_fast.kernels.delta_format import CHECKSUM, LINE, LINES, RECORD_ALIGNMENT, SIZE, WHOLE, checksum
from verl_sglang_fast.schedule.rounds import aligned


def measure(new: Tensor, old: Tensor, strips: Tensor, headers: Tensor, whole: bool) -> Tensor:
    """Fill in the headers, and return the number of changed words. `strips` has each one's offset and its bytes.

    With `whole`, every strip travels whole, and has no checksum.
    """
    if new.is_cuda:
        from verl_sglang_fast.kernels.triton_pack import launch_measure

        return launch_measure(new, old, strips, headers, whole)
    total = 0
    found = headers.numpy()
    for number, (offset, nbytes) in enumerate(strips.tolist()):
        words, places = _changes(new, old, offset, nbytes)
        size = aligned(LINES + 3 * len(places), RECORD_ALIGNMENT) if len(places) else 0
        if whole or size >= nbytes or _counts(places).max() == LINE:  # a full line's count would not fit its byte
            size = nbytes | WHOLE
        found[number, SIZE] = size
        found[number, CHECKSUM] = 0 if whole else checksum(words)
        total += len(places)
    return torch.tensor(total)


def pack(new: Tensor, old: Tensor, strips: Tensor, headers: Tensor, starts: Tensor, records: Tensor) -> None:
    """Write the records that `measure` has sized. They must fit."""
    if new.is_cuda:
        from verl_sglang_fast.kernels.triton_pack import launch_pack

        launch_pack(new, old, strips, headers, starts, records)
        return
    packed = records.numpy()
    for (offset, nbytes), size, start in zip(strips.tolist(), headers[:, SIZE].tolist(), starts.tolist(), strict=True):
        if not size:
            continue
        words, places = _changes(new, old, offset, nbytes)
        if size & WHOLE:
            record = words.view(np.uint8)
        else:
            parts = _counts(places).astype(np.uint8), words[places].view(np.uint8), (places % LINE).astype(np.uint8)
            record = np.concatenate(parts)
        packed[start : start + len(record)] = record


def _changes(new: Tensor, old: Tensor, offset: int, nbytes: int) -> tuple[NDArray[np.uint16], NDArray[np.int64]]:
    """A strip's new words, and the places of those that have changed."""
    # Not `numpy()`, after which a scratch buffer could no longer be freed in place.
    words, before = (np.from_dlpack(each[offset : offset + nbytes]).view(np.uint16) for each in (new, old))
    return words, np.flatnonzero(words != before)


def _counts(places: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.bincount(places // LINE, minlength=LINES)
