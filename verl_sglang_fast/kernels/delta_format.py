"""The form of a delta: the 16-bit words that differ from those of the last sync, whatever their data type.

The bytes that a whole sync would send are cut into strips of `LINES` lines. Each strip has a header of two int32: the
size of its record, and the checksum of all its new words. The records follow each other, and each is one of these:

- empty, if nothing has changed;
- a byte for each line that counts its changed words, then those words, then a byte for each one's place in its line;
- all the strip's words. Its size then has the bit `WHOLE`.
"""

from __future__ import annotations

import hashlib
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LINE = 256
"""Words. A place within it takes one byte."""
LINES = 16
WORDS = LINE * LINES
STRIP_BYTES = 2 * WORDS
HEADER_BYTES = 8
SIZE, CHECKSUM = range(2)
RECORD_ALIGNMENT = 8
WHOLE = 1

FACTORS = np.frombuffer(hashlib.shake_128(b"strip").digest(4 * WORDS), dtype=np.uint32) | 1
"""A checksum adds up each word times the factor of its place. They are odd, so one changed word always changes it."""


def checksum(words: NDArray[np.uint16]) -> NDArray[np.int32]:
    """Along the last axis. Words of zero add nothing, so the parts of a strip can be added up apart."""
    products = words * FACTORS[: words.shape[-1]]
    return np.asarray(products.sum(axis=-1, dtype=np.uint32)).view(np.int32)


def record_bounds(headers: Tensor) -> Tensor:
    """Where each record starts, and where the last one ends."""
    ends = (headers[:, SIZE] & ~WHOLE).cumsum(0, dtype=torch.int64)
    return torch.cat([ends.new_zeros(1), ends])


@cache
def factors_on(device: torch.device) -> Tensor:
    return torch.from_numpy(FACTORS.view(np.int32)).to(device)
