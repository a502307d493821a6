"""Compose a job in spite of the overrides that were right for an older verl."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_REMOVED = {
    r"([\w.]+\.(?:megatron|fsdp_config))\.grad_offload": r"gradients follow \1.param_offload",
}
"""The pattern of each key that verl no longer has, with why it is not needed."""
_RESPELT = {
    r"([\w.]+\.engine_kwargs\.\w+\.\w+)": r"+\1",
    r"actor_rollout_ref\.actor\.model_engine": "model_engine",
    r"reward_model\.overlong_buffer\.(\w+)": r"++reward.reward_kwargs.overlong_buffer_cfg.\1",
    r"\+([\w.]+)": r"++\1",  # verl has gained the key
}
"""How an override that Hydra refuses begins, and how it begins today."""
_REFUSAL = re.compile(r"Could not (override|append to config\. An item is already at) '([^']+)'")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def why_removed(override: str) -> str | None:
    return _look_up(_REMOVED, override)


def respelt(override: str) -> str | None:
    today = _look_up(_RESPELT, override)
    return today and f"{today}={override.partition('=')[2]}"


def compose_call_leniently(
    hydras_compose: Callable[..., T], args: Sequence[object], kwargs: dict[str, object], any_key: bool = False
) -> tuple[T, list[str]]:
    """For a call of `Hydra.compose_config`."""
    call = inspect.signature(hydras_compose).bind(*args, **kwargs)
    if not call.arguments.get("overrides"):
        return hydras_compose(*args, **kwargs), []

    def compose(overrides: list[str]) -> T:
        call.arguments["overrides"] = overrides
        return hydras_compose(*call.args, **call.kwargs)

    return compose_leniently(compose, call.arguments["overrides"], any_key)


def compose_leniently(
    compose: Callable[[list[str]], T], overrides: Sequence[str], any_key: bool = False
) -> tuple[T, list[str]]:
    """Also returns those that Hydra refused. With `any_key`, it also leaves out those that we know nothing of."""
    given = list(overrides)
    refused: list[str] = []
    while True:
        try:
            return compose(given), refused
        except Exception as error:
            refusal = _REFUSAL.match(str(error))
            if refusal is None:
                raise
            start = f"{refusal[2]}=" if refusal[1] == "override" else f"+{refusal[2]}="
            old = [each for each in given if each.startswith(start)]
            if not old or not (any_key or why_removed(start) or respelt(start)):
                raise
        refused += [each for each in old if each in overrides]
        kept = []
        for each in given:
            today = respelt(each) if each in old else each
            if today:
                kept.append(today)
        given = kept


def _look_up(table: dict[str, str], override: str) -> str | None:
    for pattern, template in table.items():
        match = re.fullmatch(pattern, override.partition("=")[0])
        if match:
            return match.expand(template)
    return None
