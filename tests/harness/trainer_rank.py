"""One rank of verl's real Megatron engine, with our real sender."""

import logging
import logging.handlers

import torch
import torch.distributed as dist
from verl.trainer.config import CheckpointConfig
from verl.utils.device import get_device_id, get_device_name, set_expandable_segments
from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead

from verl_sglang_fast.glue.verl09.trainer import trainer_of
from verl_sglang_fast.log import logger
from verl_sglang_fast.portable.environment import MEGATRON_WITHOUT_FUSIONS
from verl_sglang_fast.sender.sender import Sender
from verl_sglang_fast.transport.shared_memory import shared_memory


class Doors:
    """Stands in for SGLang's HTTP server: it passes each engine rank its ticket."""

    def __init__(self, doors):
        self.doors = doors

    def enter_receivers(self, tickets, flush_cache):
        for door, ticket in zip(self.doors, tickets, strict=True):
            door.send(ticket)
        return self

    def fileno(self):
        return self.doors[0].fileno()

    def finish(self):
        for door in self.doors:
            door.recv()

    def close(self):
        pass


class TrainerRank:
    def __init__(self, device, folder, layout, rank, world, store, doors):
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world)
        if layout.expandable:
            set_expandable_segments(True)
        engine_config = McoreEngineConfig(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            param_offload=layout.offload,
            override_transformer_config={**MEGATRON_WITHOUT_FUSIONS, **layout.transformer},
            **{"vanilla_mbridge": False, **layout.extra},
        )
        optimizer_config = McoreOptimizerConfig(lr=1e-3, total_training_steps=10)
        model_config = HFModelConfig(path=str(folder))
        model_config.model_type = "language_model"
        self.engine = MegatronEngineWithLMHead(model_config, engine_config, optimizer_config, CheckpointConfig())
        self.engine.initialize()
        self.doors = Doors(doors)
        self.device = torch.device(get_device_id())
        self.log = logging.handlers.BufferingHandler(1000)
        logger.addHandler(self.log)
        self.allocated = []
        memory = shared_memory(self.device)
        allocate = memory.allocate
        memory.allocate = lambda nbytes: (self.allocated.append(nbytes), allocate(nbytes))[1]

    def connect(self, engine_size, options):
        self.sender = Sender(trainer_of(self.engine), self.doors, engine_size, options, self.device)
        self.sender.prepare()

    def is_offloaded(self):
        return all(p.untyped_storage().nbytes() == 0 for chunk in self.engine.module for p in chunk.parameters())

    def load(self, folder):
        self.engine.to(get_device_name(), optimizer=False, grad=False)
        self.engine.bridge.load_hf_weights(self.engine.module, str(folder))
        self._offload()

    def cast_router_bias(self, dtype):
        """Megatron does this to a bf16 bias at the first forward."""
        for chunk in self.engine.module:
            for name, buffer in chunk.named_buffers():
                if name.endswith("expert_bias"):
                    buffer.data = buffer.data.to(dtype)

    def sync(self):
        """As `ActorRolloutRefWorker.update_weights` does it."""
        self.allocated.clear()
        report = self.sender.sync(self.engine.get_per_tensor_param(base_sync_done=True)[0])
        self._offload()
        return report

    def ring_bytes(self):
        return sum(self.allocated)

    def warnings(self):
        return [record.getMessage() for record in self.log.buffer if record.levelno >= logging.WARNING]

    def _offload(self):
        if self.engine.is_param_offload_enabled:
            self.engine.to("cpu", model=True, optimizer=False, grad=False)
