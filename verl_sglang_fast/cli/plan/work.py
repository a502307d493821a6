"""The slow part of `plan`, which imports the stack. It is run as a module, on the portable stack."""

from __future__ import annotations

import pickle
from dataclasses import fields as fields_of
from pathlib import Path
from typing import Any

from sglang.srt.server_args import ServerArgs
from verl.trainer.ppo.utils import need_critic, need_reference_policy

from verl_sglang_fast.cli.plan.model import copy_config
from verl_sglang_fast.cli.plan.results import ANSWER, QUESTION, Plan, Question, plan_of
from verl_sglang_fast.cli.plan.trainer import actor_shares, traffic
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.integrations.sglang.meta_model import measure_engine
from verl_sglang_fast.integrations.verl.autotune.trainer_memory import Role
from verl_sglang_fast.integrations.verl.autotune.tuner import Tuner
from verl_sglang_fast.integrations.verl.config import ROLLOUT, engine_kwargs
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.memory.estimates import usable_bytes
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot
from verl_sglang_fast.options import PREFIX, Options


def make_plan(question: Question, folder: Path) -> Plan:
    job, setup = question.job, Setup.of(question.job)
    known = {field.name for field in fields_of(ServerArgs)}
    if unknown := sorted(engine_kwargs(setup.rollout).keys() - known):
        raise ConfigError(f"SGLang has no argument {unknown[0]}. Correct {ROLLOUT}.engine_kwargs.sglang.{unknown[0]}.")
    copy_config(question.source, question.fields, setup.model.trust_remote_code, folder)

    actor = Role("actor", job, job.trainer.nnodes * job.trainer.n_gpus_per_node)
    shares = actor_shares(actor, folder)
    # With LoRA the reference is the actor itself. A critic is taken to be of the actor's size.
    roles = ["actor", *["ref"] * (need_reference_policy(job) and not shares[0].frozen), *["critic"] * need_critic(job)]
    snapshots = [
        GpuSnapshot(
            str(rank // job.trainer.n_gpus_per_node), usable_bytes(question.gb), None, dict.fromkeys(roles, share)
        )
        for rank, share in enumerate(shares)
    ]

    def build(arguments: dict[str, Any]) -> tuple[Any, EngineFootprint]:
        return measure_engine(folder, {**arguments, "device": "cpu"})

    # First, since a loader reads the ranks of the engine that was built last.
    carried = traffic(setup, actor, folder, build(setup.server_arguments(question.fields))[0])
    if carried.path != "direct" and Options.from_custom(setup.rollout.get("custom")).path == "direct":
        raise ConfigError(f"direct cannot be used ({carried.reason}). Set {PREFIX}.path=auto to allow stream.")
    tuner = Tuner(setup, snapshots, question.fields, lambda arguments: build(arguments)[1])
    budget = tuner.budget()
    return plan_of(question, budget, tuner.remedy() if budget.shortfall else None, *carried)


if __name__ == "__main__":
    answer: Plan | ConfigError
    try:
        answer = make_plan(pickle.loads(Path(QUESTION).read_bytes()), Path("model").resolve())
    except ConfigError as error:
        answer = error
    Path(ANSWER).write_bytes(pickle.dumps(answer))
