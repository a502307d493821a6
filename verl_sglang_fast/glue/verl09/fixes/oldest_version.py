"""verl's client for partial rollouts takes the version with which a request ended for the one with which it began.

They differ under `in_flight=continue`, and for weights between two versions.
See https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/rollout/llm_server.py
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from verl_sglang_fast.glue.seam import Function

if TYPE_CHECKING:
    from verl.workers.rollout.replica import TokenOutput

OLDEST = "min_global_steps"
"""In a response's `extra_fields`."""

_attempts: ContextVar[list[int | None]] = ContextVar("attempts")
"""The oldest version of each attempt at the present request."""


async def note_attempt(verls_generate: Function, *args: object, **kwargs: object) -> TokenOutput:
    output = await verls_generate(*args, **kwargs)
    _attempts.get([]).append(getattr(output, "extra_fields", {}).get(OLDEST))
    return output


async def keep_oldest(verls_generate: Function, *args: object, **kwargs: object) -> TokenOutput:
    attempts: list[int | None] = []
    token = _attempts.set(attempts)
    try:
        output = await verls_generate(*args, **kwargs)
    finally:
        _attempts.reset(token)
    known = [version for version in attempts if version is not None]
    if known:
        output.extra_fields[OLDEST] = known[0]
    return output
