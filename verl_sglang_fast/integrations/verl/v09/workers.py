"""Find things inside one of verl's Ray actors, which hosts several workers, such as the actor and the critic."""

from __future__ import annotations

from typing import Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import SyncError


def rollout_worker(actor: Any) -> Any:
    for worker in (actor, *_hosted(actor).values()):
        if hasattr(getattr(worker, "rollout", None), "last_switch"):
            return worker
    raise SyncError(
        f"{type(actor).__name__} holds no {ROLLOUT_NAME} rollout; custom workers need verl's `rollout` field"
    )


def training_engines(actor: Any) -> dict[str, Any]:
    """By role."""
    hosted = _hosted(actor)
    found = {"critic": hosted.get("critic")}
    for role in ("actor", "ref"):
        found[role] = next(filter(None, (getattr(worker, role, None) for worker in (actor, *hosted.values()))), None)
    return {role: worker.engine for role, worker in found.items() if worker is not None}


def _hosted(actor: Any) -> dict[str, Any]:
    return getattr(actor, "worker_dict", None) or getattr(actor, "fused_worker_dict", None) or {}
