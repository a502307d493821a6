"""Keep Python's full garbage collections short in the processes that a step or a user waits for.

See https://docs.python.org/3/library/gc.html#gc.freeze
"""

import gc
from collections.abc import Callable
from functools import cache


@cache
def freeze_heap() -> None:
    """Later collections skip all that exists now. Over the imported stack, one stops a process for up to a second.

    Reference counts still free a frozen object, but a cycle of them stays for good. So only the first call counts, and
    a process that uses a GPU must make it before it holds anything of a step's.
    """
    gc.collect()  # start-up's garbage may hold GPU memory
    freeze_with_garbage()


def freeze_with_garbage() -> None:
    """`freeze_heap` without its slow first collection, for a process that holds no GPU memory. Call it only once."""
    gc.freeze()
    gc.collect()  # or Python would wait for a quarter of the old heap's count, and then have that much to scan


def freeze_afterwards(verls_method: Callable[..., object], *args: object, **kwargs: object) -> object:
    """For a worker through which the last response passes on its way to training, while all GPUs idle."""
    result = verls_method(*args, **kwargs)
    freeze_heap()
    return result
