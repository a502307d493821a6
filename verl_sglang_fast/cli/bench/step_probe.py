"""Notes when things happen in a verl job, under any rollout. verl imports it in every process."""

from __future__ import annotations

import functools
import os
from typing import Any

import psutil

from verl_sglang_fast.cli.bench.events import EVENTS, note, span
from verl_sglang_fast.import_hooks import after_import


def _watch_trainers(module: Any) -> None:
    import torch

    from verl_sglang_fast.transport.device import synchronize

    trainer = module.MegatronEngine
    process = psutil.Process()
    verls_eval_mode = trainer.eval_mode
    at_first = process.memory_info().rss

    def eval_mode(self: Any, **kwargs: Any) -> Any:
        note("scoring", amount=process.memory_info().rss - at_first)
        if self.optimizer is not None:
            note("parameters", amount=sum(p.numel() for chunk in self.module for p in chunk.parameters()))
        return verls_eval_mode(self, **kwargs)

    trainer.eval_mode = eval_mode
    trainer.to = span("offload", lambda: synchronize(torch.device(module.get_device_id())))(trainer.to)


def _watch_driver(module: Any) -> None:
    driver = module.PPOTrainerSync
    driver.on_sample_end = span("sleep")(driver.on_sample_end)
    driver.on_step_end = span("update")(driver.on_step_end)


def _note_when_done(what: str, owner: object, name: str) -> None:
    verls = getattr(owner, name)

    @functools.wraps(verls)
    async def noted(*args: Any, **kwargs: Any) -> Any:
        result = await verls(*args, **kwargs)
        note(what)
        return result

    setattr(owner, name, noted)


def _watch_responses(module: Any) -> None:
    _note_when_done("response", module.LLMServerClient, "generate")


def _watch_queue(module: Any) -> None:
    """A prompt is marked finished once all its responses have their rewards, and are stored."""
    _note_when_done("marked", module, "async_kv_put")


if EVENTS in os.environ:
    after_import("verl.workers.engine.megatron.transformer_impl")(_watch_trainers)
    after_import("verl.trainer.ppo.v1.trainer_sync")(_watch_driver)
    after_import("verl.workers.rollout.llm_server")(_watch_responses)
    after_import("transfer_queue")(_watch_queue)
