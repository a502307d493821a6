"""Run the check of the probabilities when the actor first scores a batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from verl.utils.device import get_device_id

from verl_sglang_fast.glue.verl.agreement import Agreement, say_not_compared
from verl_sglang_fast.options import Options

if TYPE_CHECKING:
    from verl import DataProto
    from verl.workers.megatron_workers import ActorRolloutRefWorker


def compare_in_first_step(worker: ActorRolloutRefWorker, options: Options) -> None:
    rollout = worker.config.rollout
    if rollout.mode != "sync" or rollout.multi_turn.enable:
        say_not_compared("verl 0.5 keeps the engine's only for single turns with mode=sync")
        return
    if rollout.temperature != 1:
        say_not_compared("verl 0.5's Megatron trainer leaves the temperature out")
        return
    agreement = Agreement(options.max_logprob_gap, rollout.top_p, torch.device(get_device_id()))
    verls_scoring = worker.actor.compute_log_prob
    users_choice = rollout.calculate_log_probs
    rollout.calculate_log_probs = True  # verl 0.5 only makes metrics of them

    def compute_log_prob(data: DataProto, *args: object, **kwargs: object) -> object:
        worker.actor.compute_log_prob = verls_scoring
        rollout.calculate_log_probs = users_choice
        result = verls_scoring(data, *args, **kwargs)
        if "rollout_log_probs" in data.batch:
            engines = data.batch["rollout_log_probs"]
            sampled = data.batch["attention_mask"][:, -engines.shape[1] :]
            agreement.add(engines, result[0].to(engines.device), sampled)
            agreement.judge()
        return result

    worker.actor.compute_log_prob = compute_log_prob
