"""One rank of verl 0.5.0's real Megatron worker, which starts SGLang's real engine."""

import asyncio
import hashlib
import json
import logging
import logging.handlers
import multiprocessing
import os
import tempfile
from contextlib import ExitStack
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch
from mbridge import AutoBridge
from megatron.core.optimizer import DistributedOptimizer
from safetensors.torch import load_file
from sglang.srt.entrypoints import engine
from verl import DataProto
from verl.models.mcore.weight_converter import McoreToHFWeightConverterDpskv3
from verl.utils import megatron_utils
from verl.utils.checkpoint import megatron_checkpoint_manager
from verl.utils.device import get_torch_device
from verl.workers import megatron_workers

from verl05.jobs import compose


class Worker:
    def __init__(self, scratch, overrides, fork_server):
        os.chdir(scratch)
        # SGLang's processes come from the tests' fork server, which saves each of them 15 s of imports.
        vars(forkserver._forkserver).update(_forkserver_address=fork_server, ensure_running=lambda: None)
        engine.mp = multiprocessing.get_context("forkserver")
        self.log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("verl_sglang_fast").addHandler(self.log)
        assert not hasattr(megatron_workers.ActorRolloutRefWorker._build_rollout, "__wrapped__")  # until external_lib
        self.job = compose(overrides)
        if self.job.algorithm.adv_estimator == "gae":
            megatron_workers.CriticWorker(self.job.critic).init_model()
        if self.job.actor_rollout_ref.actor.use_kl_loss:
            megatron_workers.ActorRolloutRefWorker(self.job.actor_rollout_ref, "ref").init_model()
        self.worker = megatron_workers.ActorRolloutRefWorker(self.job.actor_rollout_ref, "actor_rollout")
        self.worker.init_model()
        self.manager = self.worker.sharding_manager
        self.inspect(None)  # notes the addresses at launch

    def classes(self):
        return [kind.__name__ for kind in type(self.manager).__mro__[:2]], self.worker.config.rollout.name

    def train(self, folder):
        """The weights go in through mbridge, so that verl's own converter does not check itself."""
        chunks = self.worker.actor_module
        if self.manager.offload_param:
            megatron_utils.load_megatron_model_to_gpu(chunks)
        AutoBridge.from_config(self.worker.hf_config).load_weights(chunks, str(folder))
        if self.manager.offload_param:
            megatron_utils.offload_megatron_model_to_cpu(chunks)

    def update_actor(self):
        """A real step on a made-up batch. Returns a digest of the offloaded parameters before it, and one after."""

        def digest():
            copies = [buffer.param_data.cpu_data for chunk in self.worker.actor_module for buffer in chunk.buffers]
            return hashlib.blake2b(torch.cat(copies).view(torch.uint8).numpy()).digest()

        ids, ones, before = torch.arange(16).view(2, 8), torch.ones(2, 4), digest()
        tensors = {
            **{"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": ids % 8},
            **{"responses": ids[:, 4:], "response_mask": ones, "advantages": ones, "old_log_probs": -6 * ones},
        }
        self.worker.update_actor(DataProto.from_dict(tensors, meta_info={"temperature": 1, "global_token_num": [16]}))
        return before, digest()

    def save(self, folder, contents):
        self.worker.checkpoint_mananager.checkpoint_save_contents = contents
        self.worker.save_checkpoint(str(folder), max_ckpt_to_keep=1)

    def save_to_a_full_disk(self, folder):
        with mock.patch.object(megatron_checkpoint_manager, "save_dist_checkpointing", return_value=None):
            self.save(folder, ["model"])

    def load(self, folder, contents):
        self.worker.checkpoint_mananager.checkpoint_load_contents = contents
        restore = DistributedOptimizer._set_main_param_and_optimizer_states

        def with_a_step(optimizer, parameter, tensors):
            """Only PyTorch's Adam, which stands in for Transformer Engine's, has a count for each parameter."""
            restore(optimizer, parameter, {**tensors, "step": next(iter(optimizer.optimizer.state.values()))["step"]})

        with mock.patch.object(DistributedOptimizer, "_set_main_param_and_optimizer_states", with_a_step):
            self.worker.load_checkpoint(str(folder))

    def stop_learning(self):
        for group in self.worker.actor_optimizer.param_groups:
            group["lr"] = 0.0

    def enter(self, folder):
        """What each scheduler rank finds while the manager is entered, and the manager's timing."""
        with self.manager:
            found = self.inspect(folder)
        return found, {str(name): value for name, value in self.manager.timing.items()}

    def enter_watching(self):
        """Whether the offloaded actor stayed where it was, and the order of the requests to wake and to update."""
        flats = [buffer.param_data for chunk in self.worker.actor_module for buffer in chunk.buffers]
        copies, order = [flat.cpu_data for flat in flats], []
        with ExitStack() as stack:
            if self.manager.inference_engine is not None:
                socket = self.manager.inference_engine.tokenizer_manager.send_to_scheduler
                send = type(socket).send_pyobj

                def watched(socket, request):
                    order.append((type(request).__name__, getattr(request, "tags", None)))
                    return send(socket, request)

                stack.enter_context(mock.patch.object(type(socket), "send_pyobj", watched))
            with self.manager:
                requests = list(order)
        return all(flat.cpu_data is copy for flat, copy in zip(flats, copies, strict=True)), requests

    def pretend_free_memory(self, nbytes):
        get_torch_device().mem_get_info = lambda *args: (nbytes, 80 << 30)

    def update_with_grad(self, folder):
        """Non-leaf tensors that require grad, which are not the trainer's."""
        weights = load_file(Path(folder, "model.safetensors"))
        run = asyncio.get_event_loop().run_until_complete
        run(self.manager.update_weights((name, tensor.requires_grad_() * 1) for name, tensor in weights.items()))
        found = self.inspect(folder)
        run(self.manager.release_memory())
        return found

    def wake_without_sync(self, folder):
        if self.worker.config.rollout.free_cache_engine:
            asyncio.get_event_loop().run_until_complete(self.manager.inference_engine.resume_memory_occupation())
        return self.inspect(folder)

    def generate(self, prompt):
        """Through verl's own method. Returns the response, its log-probabilities and the step's timing."""
        ids = torch.tensor([prompt])
        tensors = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "position_ids": torch.arange(len(prompt))[None],
        }
        output = self.worker.generate_sequences(DataProto.from_dict(tensors, meta_info={"do_sample": False}))
        timing = {str(name): value for name, value in output.meta_info["timing"].items()}
        return output.batch["responses"][0].tolist(), output.batch["rollout_log_probs"][0].tolist(), timing

    def inspect(self, folder):
        if self.manager.inference_engine is None:
            return []
        with tempfile.TemporaryDirectory() as into:
            self.manager.inference_engine.collective_rpc("inspect", folder=folder and str(folder), into=into)
            return [json.loads(path.read_text()) for path in sorted(Path(into).iterdir())]

    def messages(self):
        return "\n".join(record.getMessage() for record in self.log.buffer)


class WorkerThatDoesArithmetic(Worker):
    def __init__(self, *args):
        convert = McoreToHFWeightConverterDpskv3.convert_param
        McoreToHFWeightConverterDpskv3.convert_param = lambda self, name, tensors: convert(
            self, name, [tensor * 1 for tensor in tensors]
        )
        super().__init__(*args)


class WorkerOnAFullCard(Worker):
    def __init__(self, *args):
        self.pretend_free_memory(1 << 20)
        super().__init__(*args)
