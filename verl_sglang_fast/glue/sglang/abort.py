"""End an engine's running requests without SGLang's wait."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_POLL_S = 0.005
_POLLS_FOR_EACH_ABORT = 20


async def abort_quickly(manager: TokenizerManager) -> None:
    """New requests then wait, until `continue_generation`. SGLang's own pause looks once a second for their end.

    See https://github.com/sgl-project/sglang/blob/v0.5.12/python/sglang/srt/managers/tokenizer_manager.py
    """
    async with manager.is_pause_cond:
        manager.is_pause = True
    polls = 0
    while await manager.model_update_lock.is_locked():  # each running request holds it for reading
        if polls % _POLLS_FOR_EACH_ABORT == 0:  # again, for a request that was still being tokenized
            manager.abort_request(abort_all=True)
        polls += 1
        await asyncio.sleep(_POLL_S)
