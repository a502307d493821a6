"""The bytes that one step's checkpoint takes on disk."""

from __future__ import annotations

from verl_sglang_fast.glue.verl.spec import JobSpec, ModelSpec
from verl_sglang_fast.memory.inputs import ParameterCounts

_MASTER_BYTES = 4


def checkpoint_bytes(spec: JobSpec, parameters: int, counts: list[ParameterCounts]) -> int:
    """Of the actor and the critic, each with that many parameters. `counts` tell the share that trains."""
    assert spec.trainer is not None
    trained = sum(each.dense + each.expert for each in counts)
    share = trained / (trained + sum(each.frozen for each in counts))
    models = [spec.trainer.models[role] for role in spec.trainer.roles if role != "ref"]
    return int(parameters * sum(_for_each_parameter(model, share, bool(spec.rollout.lora)) for model in models))


def _for_each_parameter(model: ModelSpec, trained_share: float, has_lora: bool) -> float:
    if model.is_megatron and has_lora:  # only the adapter is saved, which is too small to count
        return 0
    copies = len({"model", "hf_model"}.intersection(model.saves))
    if not model.saves_shards:  # both name one folder
        copies = min(copies, 1)
    state = _MASTER_BYTES + model.optimizer.moments_itemsize if model.is_megatron else 2 * model.itemsize
    return copies * model.itemsize + ("optimizer" in model.saves) * trained_share * state
