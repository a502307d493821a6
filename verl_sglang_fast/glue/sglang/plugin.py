"""The `sglang.srt.plugins` entry point. SGLang loads it in every server, so it acts only in those that we start."""

from __future__ import annotations

import os

from verl_sglang_fast import ROLLOUT_NAME

_IS_OURS = "VERL_SGLANG_FAST_ENGINE"
_ALLOWED = "SGLANG_PLUGINS"


def enable() -> None:
    """For the server that this process is about to start."""
    os.environ[_IS_OURS] = "1"
    if os.environ.get(_ALLOWED):
        os.environ[_ALLOWED] += f",{ROLLOUT_NAME}"


def register() -> None:
    if _IS_OURS in os.environ:
        from verl_sglang_fast.glue.sglang.hooks import register_hooks

        register_hooks()
