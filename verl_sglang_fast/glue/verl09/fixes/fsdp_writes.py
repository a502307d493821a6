"""Write an FSDP rank's model while it writes its optimizer. One thread that checksums and writes cannot fill a disk.

verl writes them in turn: https://github.com/verl-project/verl/blob/v0.9.1/verl/utils/checkpoint/fsdp_checkpoint_manager.py
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from verl_sglang_fast.glue.seam import replaced


@contextmanager
def written_together(first: str, second: str) -> Iterator[None]:
    """`torch.save` of the file named `first` returns at once, and that of `second` when both are written.

    Between the two calls, nothing may change the first one's tensors. verl logs it as saved before it is whole.
    """
    torchs_save = torch.save
    writes: list[Future[None]] = []

    def finish() -> None:
        for write in writes:
            write.result()

    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:  # under PyTorch's names for the parameters
        if str(f).endswith(first):
            writes.append(thread.submit(torchs_save, obj, f, *args, **kwargs))
            return
        torchs_save(obj, f, *args, **kwargs)
        if str(f).endswith(second):
            finish()

    with ThreadPoolExecutor(1) as thread, replaced(torch, "save", save):
        yield
    finish()
