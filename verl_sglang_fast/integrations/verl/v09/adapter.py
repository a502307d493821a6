"""The rollout object in each of verl's trainer workers."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from verl.utils.device import get_device_id, get_torch_device
from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter
from verl.workers.rollout.sglang_rollout.utils import SGLANG_LORA_NAME, normalize_peft_config_for_sglang

from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.integrations.sglang.client import SGLangClient
from verl_sglang_fast.integrations.sglang.lora import pickle_by_value
from verl_sglang_fast.integrations.verl.config import serves_adapter, trains_draft, why_stream
from verl_sglang_fast.integrations.verl.v09.fp8 import Quantiser
from verl_sglang_fast.integrations.verl.v09.relay import relay
from verl_sglang_fast.layout.trace import Weights
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.sender import Sender, SyncReport
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.sender.waking import check_room
from verl_sglang_fast.transport.rank_group import RankGroup


class FastServerAdapter(ServerAdapter):
    """Behaves as verl's own adapter until its replica calls `settle` and `connect`."""

    sleep_level: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fast: tuple[Sender, SGLangClient] | None = None
        self._server: Any = None
        self._wake_s: dict[tuple[str, ...], float] = {}
        self._sync_s = 0.0
        self._report: SyncReport | None = None
        self._options = Options.from_custom(self.config.custom)
        self._group: RankGroup | None = None
        self._needs: dict[str, int] = {}
        self._has_adapter = self._weights_slept = False
        self._quantise: Callable[[Weights], Weights] = iter
        if self.config.quantization == "fp8":
            self._quantise = Quantiser(
                self.model_config.hf_config.quantization_config, getattr(torch, self.config.dtype)
            )

    def settle(self, options: Options, needs: dict[str, int]) -> None:
        """A collective over all trainer ranks. `needs` has the bytes that each of SGLang's tags takes to wake."""
        self._options, self._needs, self._group = options, needs, RankGroup(options.timeout_s)
        if options.sleep == "keep":
            self.sleep_level = 1

    def connect(self, trainer: Trainer | NotDirect, host: str, port: int, server: Any) -> None:
        """A collective over all trainer ranks, before the engine first sleeps. `server` is its Ray actor."""
        client = SGLangClient(host, port, self._options.timeout_s, trains_draft(self.config, self.model_config))
        if reason := why_stream(self.config, self.model_config):
            trainer = NotDirect(reason)
        engine_size = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        sender = Sender(trainer, client, engine_size, self._options, torch.device(get_device_id()), self._group)
        sender.prepare()
        self._fast, self._server = (sender, client), server

    async def resume(self, tags: list[str]) -> None:
        started = time.perf_counter()
        if self.sleep_level == 1:
            # The weights never slept. verl allows for that only under the name "sglang".
            tags = [tag for tag in tags if tag != "weights"]
        if self._group is not None and self.config.free_cache_engine:
            # Even with no tags: it is a collective, and other replicas may have dropped their weights.
            check_room(self._group, {tag: self._needs.get(tag, 0) for tag in tags}, get_torch_device())
        if not tags:  # to SGLang, no tags means all of them
            return
        if self._fast is None:
            await super().resume(tags)
        elif self.config.free_cache_engine:
            self._weights_slept |= "weights" in tags
            if self.rollout_rank == 0:
                self._fast[1].resume(tags)
        self._wake_s[tuple(tags)] = time.perf_counter() - started

    async def release(self) -> None:
        if self._fast is None:
            await super().release()
        elif self.rollout_rank == 0 and self.config.free_cache_engine:
            self._fast[1].release(["kv_cache"] if self.sleep_level == 1 else ["kv_cache", "weights"])

    async def update_weights(self, weights: Any, global_steps: int | None = None, **kwargs: Any) -> None:
        started = time.perf_counter()
        if self._fast is None:
            await super().update_weights(weights, global_steps=global_steps, **kwargs)
        elif kwargs.get("peft_config") and kwargs.get("base_sync_done"):
            self._report = None
            await self._swap_adapter(kwargs["peft_config"], weights)
        elif hasattr(weights, "__aiter__"):
            self._report = await relay(weights, self._sync)
        else:
            self._report = self._sync(weights)
        if self._fast is not None and self.rollout_rank == 0 and global_steps is not None:
            await self._server.set_global_steps.remote(global_steps)
        self._sync_s = time.perf_counter() - started

    def _sync(self, weights: Weights) -> SyncReport:
        assert self._fast is not None
        if serves_adapter(self.model_config):  # verl names the base weights for vLLM
            weights = ((name.replace(".base_layer.", "."), tensor) for name, tensor in weights)
        slept, self._weights_slept = self._weights_slept, False
        return self._fast[0].sync(self._quantise(weights), slept)

    async def _swap_adapter(self, peft_config: dict[str, Any], weights: Weights) -> None:
        """verl's own request for this has a field that SGLang 0.5.12 lacks."""
        assert self._fast is not None and self._group is not None
        client = self._fast[1]
        with self._group.raise_on_all_ranks():
            # On every rank, since the export and `full_tensor` are collectives.
            tensors = {name: part.full_tensor() if isinstance(part, DTensor) else part for name, part in weights}
            if self.rollout_rank == 0:
                if self._has_adapter:
                    client.unload_adapter(SGLANG_LORA_NAME)
                config = normalize_peft_config_for_sglang(peft_config)
                client.load_adapter(SGLANG_LORA_NAME, config, pickle_by_value(tensors))
                self._has_adapter = True
                await self._server.clear_kv_cache.remote()

    def last_switch(self) -> tuple[float, float, SyncReport | None]:
        """Seconds spent waking around the last sync, seconds of that sync, and its report if it was ours."""
        return sum(self._wake_s.values()), self._sync_s, self._report
