"""The one way in which the driver runs our code in one of verl's workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle


def run_in_worker(worker: ActorHandle, function: Callable[..., object], *args: object) -> ObjectRef:
    """Returns Ray's reference to `function(actor, *args)`, which runs in the thread of the worker's own methods.

    That thread has the worker's GPU as its current device, and an ordinary stack. Ray's own way to pass a function to
    an actor has neither: it runs on a fiber, whose 256 KiB NCCL overflows with no error.
    """
    return worker.execute_with_func_generator.remote(function, *args)
