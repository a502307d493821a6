"""The parts of an asynchronous job that a sync passes through, on one GPU and without Ray."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.replica import RolloutMode

from verl_sglang_fast.cli.bench.async_ranks import RolloutRank, TrainerRank
from verl_sglang_fast.cli.bench.local_actors import here, in_a_child
from verl_sglang_fast.cli.bench.server import PROBE, probe
from verl_sglang_fast.glue.sglang.client import SGLangClient
from verl_sglang_fast.glue.verl.autotune.launch import Launch
from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import FastCheckpointEngine
from verl_sglang_fast.glue.verl09.rollout.replica import FastReplica
from verl_sglang_fast.glue.verl09.rollout.server import LAUNCH_KEY, FastHttpServer
from verl_sglang_fast.glue.verl09.rollout.update import update_beside_requests
from verl_sglang_fast.glue.verl09.rollout.workers import gpus_of
from verl_sglang_fast.options import Options
from verl_sglang_fast.portable.environment import sglang_arguments
from verl_sglang_fast.sender.sync import SyncReport


@dataclass
class _Decided:
    """In place of a budget."""

    decision: Launch

    async def launch(self, workers: object) -> Launch:
        return self.decision


@dataclass
class _Trainers:
    """In place of verl's group of workers."""

    rank: Any
    world_size: int = 1

    def execute_checkpoint_engine(self, *columns: list[object]) -> list[Any]:
        return [self.rank.execute_checkpoint_engine.remote(*(column[0] for column in columns))]


class AsyncJob:
    """It also stands for verl's manager. Its engine has the trainer's weights, of version 0, once `start` returns."""

    def __init__(self, model: Path, device: torch.device) -> None:
        self._model = model
        self._device = device
        self.version = 0

    async def start(self, options: Options, has_room: bool, **engine_arguments: Any) -> None:
        self.trainer, self.rollout = await asyncio.gather(
            in_a_child(TrainerRank, self._model, self._device, has_room), in_a_child(RolloutRank)
        )
        arguments = {**sglang_arguments(self._device.type), "custom_weight_loader": [PROBE], **engine_arguments}
        config = RolloutConfig(
            name="sglang",
            tensor_model_parallel_size=1,
            load_format="dummy",
            skip_tokenizer_init=True,
            enforce_eager=self._device.type == "cpu",
            custom={LAUNCH_KEY: _Decided(Launch(arguments, options))},
        )
        model = HFModelConfig(path=str(self._model), load_tokenizer=False)
        gpu = await gpus_of([self.rollout])
        self.server = FastHttpServer(config, model, RolloutMode.STANDALONE, [self.rollout], 0, 0, 1, gpu, 0)
        await self.server.launch_server()
        self.replica = replica = FastReplica(0, config, model, gpus_per_node=1)
        replica.workers = [self.rollout]
        replica._server_handle = here(self.server)
        replica.servers = [replica.server_handle]
        replica.continues_requests = options.in_flight == "continue"
        self.replicas = [replica]
        self.actor_wg = _Trainers(self.trainer)
        await self.rollout.attach.remote(*self.server.get_server_address(), options)
        await self._join()
        await self.sync_whole()

    async def update(self) -> SyncReport:
        """To the next version, as our driver does."""
        self.version += 1
        manager: Any = self
        if not await update_beside_requests(manager, self.version):
            await self.sync_whole()
        report: SyncReport = await self.rollout.report.remote()
        return report

    async def sync_whole(self) -> None:
        ranks = self.trainer, self.rollout
        await self.replica.abort_all_requests()
        await asyncio.gather(*(rank.sync_whole.remote() for rank in ranks))
        await self.server.set_global_steps(self.version)
        await self.replica.resume_generation()
        await asyncio.gather(*(rank.execute_checkpoint_engine.remote("remember") for rank in ranks))

    async def offload_trainer(self) -> None:
        """The next sync must be a whole one."""
        await self.trainer.offload.remote()
        await self._join()

    async def digests(self) -> dict[str, bytes]:
        """Of the engine's tensors. It waits for the running requests."""
        client = SGLangClient(*self.server.get_server_address())
        answer = await asyncio.to_thread(probe, client, self._model.parent / "answer", "checksum")
        return dict(answer.digests)

    async def _join(self) -> None:
        ranks = self.trainer, self.rollout
        metadata = await asyncio.gather(*(rank.execute_checkpoint_engine.remote("prepare") for rank in ranks))
        meeting = FastCheckpointEngine.build_topology(1, 1, metadata)[0]["meeting"][0]
        calls = (
            rank.execute_checkpoint_engine.remote("init_process_group", n, meeting) for n, rank in enumerate(ranks)
        )
        await asyncio.gather(*calls)
