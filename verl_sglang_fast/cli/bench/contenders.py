"""The ways to sync, each behind the interface of verl's rollout adapter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput
from sglang.srt.utils import MultiprocessingSerializer
from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket
from sglang.srt.weight_sync.utils import update_weights as sglang_update_weights
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.sglang_rollout.http_server_engine import AsyncHttpServerAdapter
from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.bench.server import HOST, Server
from verl_sglang_fast.glue.verl.path import choose_path
from verl_sglang_fast.glue.verl.spec import JobSpec
from verl_sglang_fast.glue.verl09.rollout.adapter import FastServerAdapter, ReplicaInfo
from verl_sglang_fast.kernels.warm_up import compile_usual_kernels
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.sender.trainer import Trainer


def verl_adapter(kind: type, model: Path, server: Server, device: str, **rollout: Any) -> Any:
    """An adapter with verl's default settings, pointed at `server` without Ray."""
    mesh = init_device_mesh(device, (1, 1, 1), mesh_dim_names=("dp", "infer_tp", "infer_pp"))
    config = RolloutConfig(name="sglang", tensor_model_parallel_size=1, **rollout)
    adapter = kind(config, HFModelConfig(path=str(model), load_tokenizer=False), mesh)
    adapter._engine = AsyncHttpServerAdapter(
        model_path=str(model), host=HOST, port=server.port, launch_server=False, device=device
    )
    return adapter


def our_adapter(path: str, model: Path, server: Server, device: str, **rollout: Any) -> Any:
    return verl_adapter(FastServerAdapter, model, server, device, custom={ROLLOUT_NAME: {"path": path}}, **rollout)


def head_start(adapter: FastServerAdapter, trainer: Trainer, device: torch.device) -> None:
    """What a job's workers do while SGLang starts."""
    adapter.trace_ahead(trainer)
    compile_usual_kernels(device)


def connect(adapter: FastServerAdapter, trainer: Trainer, server: Server) -> None:
    """As our replica does, but with the adapter's own options in place of a budget's."""
    spec = adapter.spec
    info = ReplicaInfo(HOST, server.port, range(spec.engine_size), spec.options, choose_path(JobSpec(spec)))
    adapter.connect(trainer, info)


class PerTensor(ServerAdapter):
    """One request for each tensor, as verl did before it had buckets."""

    async def update_weights(self, weights: Weights) -> None:
        for pair in weights:
            await sglang_update_weights(self._engine, [pair], "infer_tp", self.device_mesh)


class FlattenedBucket(ServerAdapter):
    """slime's method: one flat tensor and one request for each bucket."""

    bucket_bytes: int

    async def update_weights(self, weights: Weights) -> None:
        monkey_patch_torch_reductions()
        batch: list[tuple[str, Tensor]] = []
        size = 0
        for name, tensor in weights:
            if batch and size + tensor.nbytes > self.bucket_bytes:
                await self._send(batch)
                batch = []
                size = 0
            batch.append((name, tensor.detach()))
            size += tensor.nbytes
        await self._send(batch)
        await self._engine.flush_cache()

    async def _send(self, batch: list[tuple[str, Tensor]]) -> None:
        # Widest first, so that every tensor starts at a multiple of its element size.
        bucket = FlattenedTensorBucket(named_tensors=sorted(batch, key=lambda pair: -pair[1].itemsize))
        payload = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
        request = UpdateWeightsFromTensorReqInput(
            [MultiprocessingSerializer.serialize(payload)], load_format="flattened_bucket", flush_cache=False
        )
        await self._engine.update_weights_from_tensor(request)
