"""The slow part of `plan`, which imports the stack. It is run as a module, on the portable stack."""

from __future__ import annotations

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from verl.trainer.ppo.utils import need_critic, need_reference_policy

from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.cli.plan.model import copy_config
from verl_sglang_fast.cli.plan.results import (
    ANSWER,
    QUESTION,
    Budgeted,
    Plan,
    Question,
    Traffic,
    plan_of,
)
from verl_sglang_fast.cli.plan.standalone import budget_standalone
from verl_sglang_fast.cli.plan.trainer import build_actor, traffic
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.sglang.arguments import unknown_arguments
from verl_sglang_fast.glue.sglang.meta_model import measure_engine
from verl_sglang_fast.glue.verl.autotune.tuner import Tuner
from verl_sglang_fast.glue.verl.names import ROLLOUT
from verl_sglang_fast.glue.verl.path import choose_path, standalone_job
from verl_sglang_fast.glue.verl.server_arguments import server_arguments
from verl_sglang_fast.glue.verl.spec import NO_ENGINE
from verl_sglang_fast.glue.verl09.fixes.heap import freeze_heap
from verl_sglang_fast.glue.verl09.trainer.offload_mode import expected_offloadable
from verl_sglang_fast.memory.estimates import usable_bytes
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot
from verl_sglang_fast.options import PREFIX


def make_plan(question: Question, folder: Path) -> Plan:
    spec, trainer = question.spec, question.spec.trainer
    assert trainer is not None and spec.origin is not None
    for name in unknown_arguments(spec.rollout.sglang_arguments):
        raise ConfigError(f"SGLang has no argument {name}. Correct {ROLLOUT}.engine_kwargs.sglang.{name}.")
    copy_config(question.source, question.fields, spec.rollout.trust_remote_code, folder)
    freeze_heap()  # the builds and the search for a remedy make much garbage

    # A critic is taken to be of the actor's size.
    roles = ["actor"]
    if need_reference_policy(spec.origin.config) and not spec.rollout.lora:  # with LoRA it is the actor itself
        roles.append("ref")
    if need_critic(spec.origin.config):
        roles.append("critic")
    report_progress("Building the trainer")
    actor, snapshots, offloadable = build_actor(spec, trainer.actor, folder), [], expected_offloadable(spec, roles)
    for rank, counts in enumerate(actor.counts):
        host = str(rank // trainer.gpus_per_node)
        domain = str(rank // question.nvlink_gpus) if question.nvlink_gpus else None
        snapshots.append(
            GpuSnapshot(host, usable_bytes(question.gb), None, dict.fromkeys(roles, counts), None, offloadable, domain)
        )

    def build(arguments: dict[str, Any]) -> tuple[nn.Module, EngineFootprint]:
        return measure_engine(folder, {**arguments, "device": "cpu"})

    # First, since a loader reads the ranks of the engine that was built last.
    report_progress("Building the engine, and tracing the sync")
    engine_model, footprint = build(arguments := server_arguments(spec, question.fields))
    apart = standalone_job(spec)[1]
    choice = apart if spec.mode == NO_ENGINE else choose_path(spec)
    carried = traffic(spec, actor, folder, engine_model, choice)
    if carried.path != "direct" and spec.rollout.options.path == "direct" and not spec.rollout.own_nodes:
        raise ConfigError(f"direct cannot be used ({carried.reason}). Set {PREFIX}.path=auto to allow stream.")
    tuner = Tuner(spec, snapshots, question.fields, lambda asked: footprint if asked == arguments else build(asked)[1])
    budget, standalone = tuner.budget(), None
    budget = replace(budget, job=replace(budget.job, uncounted=(*budget.job.uncounted, *actor.left_out)))
    if budget.shortfall:
        report_progress("It does not fit. Looking for the smallest change with which it does")
    if spec.rollout.own_nodes:
        whole = carried.stock_received
        to_standalone = carried if apart.path == "direct" else Traffic(apart.path, apart.reason, whole, whole)
        standalone = budget_standalone(spec, question.fields, usable_bytes(question.gb), tuner.measure, to_standalone)
    return plan_of(
        question, actor.counts, Budgeted(budget, tuner.remedy() if budget.shortfall else None, carried), standalone
    )


if __name__ == "__main__":
    answer: Plan | ConfigError
    try:
        answer = make_plan(pickle.loads(Path(QUESTION).read_bytes()), Path("model").resolve())
    except ConfigError as error:
        answer = error
    Path(ANSWER).write_bytes(pickle.dumps(answer))
