"""verl 0.5's sharding manager for Megatron and SGLang, over our sender."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch
from verl.utils.device import get_device_id, get_torch_device
from verl.utils.megatron_utils import load_megatron_model_to_gpu, offload_megatron_model_to_cpu, per_tensor_generator
from verl.workers.rollout.sglang_rollout.sglang_rollout import SGLangRollout
from verl.workers.sharding_manager.megatron_sglang import MegatronSGLangShardingManager

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.glue.megatron.parameter_store import HostCopyStore, ReloadingStore
from verl_sglang_fast.glue.megatron.subclasses import as_plain_tensors, why_not_plain
from verl_sglang_fast.glue.sglang.v04.features import HAS_MEMORY_TAGS
from verl_sglang_fast.glue.verl.autotune.launch import START_UP, Launch
from verl_sglang_fast.glue.verl05.engine import EngineClient
from verl_sglang_fast.glue.verl05.importing_str import ImportingStr
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.log import log_block
from verl_sglang_fast.sender.sender import Sender, SyncReport
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.sender.waking import check_room
from verl_sglang_fast.transport.rank_group import RankGroup

_BEFORE_SYNC = ["weights"] if HAS_MEMORY_TAGS else ["weights", "kv_cache"]
_AFTER_SYNC = ["kv_cache"] if HAS_MEMORY_TAGS else []

T = TypeVar("T")


class FastMegatronSGLangShardingManager(MegatronSGLangShardingManager):
    """Its engine must have been started as `patches` starts it. All methods that it overrides are collectives."""

    def __init__(self, *args: object, launch: Launch, team: RankGroup, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        group = team  # the keyword is public
        self.timing: dict[str, float] = {}
        self._group = group
        self._leads = self.device_mesh["tp"].get_local_rank() == 0
        self._client = EngineClient(self.inference_engine, launch.options.timeout_s)
        self._prepared = self._asleep = False

        tokens = self.inference_engine.scheduler_info["max_total_num_tokens"] if self._leads else 0
        tokens = group.all_gather(tokens)[group.rank - group.rank % self.infer_tp_size]
        self._needs = {
            "weights": 0 if launch.options.sleep == "keep" else launch.weights,
            "kv_cache": tokens * launch.token_bytes,
        }

        device = torch.device(get_device_id())
        trainer: Trainer | NotDirect
        self._why_not_plain = why_not_plain(self.actor_module)
        if self._why_not_plain:
            trainer = NotDirect(self._why_not_plain)
        else:
            store = HostCopyStore(self.actor_module, lambda: self.offload_param, device)
            trainer = Trainer(self.actor_module, self.export, store)
        self._start_up = launch.settings if group.rank == 0 else None
        self._sender = Sender(
            trainer, self._client, self.infer_tp_size, launch.options, device, group, exchange_room=launch.exchange_room
        )
        # The sender blocks while the event loop has to carry its request. A new thread starts on GPU 0.
        self._thread = ThreadPoolExecutor(1, ROLLOUT_NAME, get_torch_device().set_device, (get_device_id(),))

    async def prepare(self) -> None:
        """Trace both models, and put the engine to sleep before verl loads a checkpoint beside it. It acts once."""
        if not self._prepared:
            self._prepared = True
            summary = await self._in_thread(self._sender.prepare)
            if self._start_up is not None:
                log_block(START_UP, {**self._start_up, **summary})
            await self.release_memory()

    def prepare_now(self) -> None:
        asyncio.get_event_loop().run_until_complete(self.prepare())

    async def wake_up(self) -> None:
        """Unlike verl's, it leaves an offloaded actor on the host, if its parameters are plain tensors."""
        started = time.perf_counter()
        await self._switch(self._sync)
        get_torch_device().empty_cache()
        self.torch_random_states = get_torch_device().get_rng_state()
        get_torch_device().set_rng_state(self.gen_random_states)
        if self.rollout_config.mode == "async":  # otherwise `__enter__` has timed it
            self.timing["reshard"] = time.perf_counter() - started

    async def update_weights(self, params: Weights) -> None:
        """Wake the engine and load these tensors, which must be the whole model. Only `wake_up` can take `direct`."""
        await self._switch(partial(self._sender.stream, params))

    async def release_memory(self) -> None:
        started = time.perf_counter()
        if self.rollout_config.free_cache_engine and not self._asleep:
            await self._in_thread(lambda: self._on_leader(self._client.release))
            self._asleep = True
        self._record(sleep_s=time.perf_counter() - started)

    async def _switch(self, sync: Callable[[bool], SyncReport]) -> None:
        def wake_and_sync() -> None:
            started = time.perf_counter()
            asleep = self._asleep
            self._asleep = False
            if asleep:
                self._wake(_BEFORE_SYNC)
            awake = time.perf_counter()
            report = sync(asleep)
            sync_s = time.perf_counter() - awake
            if asleep:
                self._wake(_AFTER_SYNC)
            self._record(wake_s=time.perf_counter() - started - sync_s, sync_s=sync_s, sleep_s=0)
            self._record(path=PATHS_BY_CODE.index(report.path), bytes=report.nbytes, proved=int(report.proved))

        await self.prepare()
        await self._in_thread(wake_and_sync)

    def _sync(self, slept: bool) -> SyncReport:
        if not self._why_not_plain:
            return self._sender.sync(self.export(), slept)
        load = partial(load_megatron_model_to_gpu, self.actor_module, load_grad=False)
        with ReloadingStore(
            self.offload_param, load, partial(offload_megatron_model_to_cpu, self.actor_module)
        ).readable():
            return self._sender.sync(as_plain_tensors(self.export()), slept)

    def _wake(self, tags: list[str]) -> None:
        if tags:
            check_room(self._group, {tag: self._needs[tag] for tag in tags}, get_torch_device())
            self._on_leader(lambda: self._client.resume(tags))

    def _on_leader(self, request: Callable[[], None]) -> None:
        with self._group.raise_on_all_ranks():
            if self._leads:
                request()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        self._client.loop = asyncio.get_running_loop()
        return await self._client.loop.run_in_executor(self._thread, work)

    def export(self) -> Weights:
        if self.bridge is not None:
            return self.bridge.export_weights(self.actor_module)
        return per_tensor_generator(
            self.actor_module,
            self.model_config,
            self.weight_converter,
            self.transformer_config,
            self.layer_name_mapping,
        )

    def _record(self, **figures: float) -> None:
        """`timing` is the only way from here to verl's logger."""
        self.timing.update({ImportingStr(f"{ROLLOUT_NAME}/{name}"): value for name, value in figures.items()})


class FastSGLangRollout(SGLangRollout):
    async def sleep(self) -> None:
        """With mode=async the workers are built inside their event loop, so this first call is the time to prepare."""
        await self.sharding_manager.prepare()
        await super().sleep()
