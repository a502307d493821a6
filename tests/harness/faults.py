"""Faults that a process does to itself, and what it holds."""

import gc
import itertools
import os

import psutil
import torch


def signal_at_second_call(kind, method, number):
    real, calls = getattr(kind, method), itertools.count(1)

    def signalling(*args, **kwargs):
        if next(calls) == 2:
            os.kill(os.getpid(), number)
        return real(*args, **kwargs)

    setattr(kind, method, signalling)


def usage():
    gc.collect()
    process = psutil.Process()
    return {
        "descriptors": process.num_fds(),
        "segments": sum("memfd:sglang_fast" in mapping.path for mapping in process.memory_maps()),
        "host": process.memory_info().rss,
        "gpu": torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0,
    }
