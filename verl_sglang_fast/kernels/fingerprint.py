"""One number for all of a buffer's bits, in a single pass at the speed of its memory."""

from __future__ import annotations

import torch
from torch import Tensor

STEP, FACTOR = 0x61C8864680B583EB, 0x2545F4914F6CDD1D
"""Odd, so that multiplying by them loses no bit."""
_CHUNK = 1 << 18


def fingerprint(storage: torch.UntypedStorage) -> Tensor:
    """It is queued on the current stream. Each word is mixed with its position, and the results are added up.

    The mixing can be undone, so one changed word always changes the sum. More can cancel only by chance.
    """
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(raw) // 8 * 8
    total = torch.zeros((), dtype=torch.int64, device=raw.device)
    for words in (raw[:whole].view(torch.int64), raw[whole:].long()):
        if not len(words):
            continue
        if words.is_cuda:
            from verl_sglang_fast.kernels.triton_fingerprint import add_mixed

            add_mixed(words, total, STEP, FACTOR)
        else:
            _add_mixed(words, total)
    return total


def _add_mixed(words: Tensor, total: Tensor) -> None:
    """The kernel's twin. The masks make the shifts logical ones."""
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK]
        mixed = chunk + torch.arange(start, start + len(chunk), device="cpu") * STEP
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
        mixed *= FACTOR
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
        total += mixed.sum()
