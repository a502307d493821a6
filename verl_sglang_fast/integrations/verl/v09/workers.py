"""Find things inside one of verl's Ray actors, which hosts several workers, such as the actor and the critic."""

from __future__ import annotations

from typing import Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.integrations.verl.v09.trainer import VerlTrainer


def rollout_worker(actor: object) -> Any:
    for worker in (actor, *_hosted(actor).values()):
        if hasattr(getattr(worker, "rollout", None), "last_switch"):
            return worker
    raise SyncError(
        f"{type(actor).__name__} holds no {ROLLOUT_NAME} rollout; custom workers need verl's `rollout` field"
    )


def trainers_by_role(actor: object) -> dict[str, VerlTrainer]:
    hosted = _hosted(actor)
    found = {"critic": hosted.get("critic")}
    for role in ("actor", "ref"):
        for worker in (actor, *hosted.values()):
            found[role] = found.get(role) or getattr(worker, role, None)
    return {role: worker.engine for role, worker in found.items() if worker is not None}


def _hosted(actor: object) -> dict[str, Any]:
    return getattr(actor, "worker_dict", None) or getattr(actor, "fused_worker_dict", None) or {}
