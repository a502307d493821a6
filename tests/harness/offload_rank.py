"""One rank with verl's real actor, reference and critic, taken through the passes of a synchronous step."""

import hashlib
import logging.handlers
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from verl.trainer.config import CheckpointConfig
from verl.utils.device import get_device_id
from verl.workers import config as configs

from harness.engines import new_engine
from harness.late_copies import LateCopies
from verl_sglang_fast.glue.megatron import offload as megatron
from verl_sglang_fast.glue.verl09.trainer import engine as offload
from verl_sglang_fast.log import logger
from verl_sglang_fast.offload import pinned
from verl_sglang_fast.offload.offloader import Offloader
from verl_sglang_fast.portable.environment import MEGATRON_WITHOUT_FUSIONS
from verl_sglang_fast.transport.rank_group import RankGroup


def digest(tensors):
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(tensor.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy())
    return found.hexdigest()[:12]


def parameters(trainer):
    return [parameter for chunk in trainer.module for parameter in chunk.parameters()]


def optimizer_state(trainer):
    for each in trainer.optimizer.chained_optimizers:
        for group in each.optimizer.param_groups if each.optimizer else ():
            for shard in group["params"]:
                if shard.dtype == torch.float32:  # a master, where the optimizer does not keep its own
                    yield shard
                state = each.optimizer.state.get(shard, {})
                yield from (state[key] for key in sorted(state) if key != "step")


class OffloadRank:
    def __init__(self, device, folder, rank, world, store):
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world)
        self.folder, self.group, self.device = folder, RankGroup(60), torch.device(get_device_id())
        self.log = logging.handlers.BufferingHandler(1000)
        logger.addHandler(self.log)
        if device == "cpu":
            megatron.AsyncCopies = LateCopies
        # Its pool of registered memory needs a compiler, and NVLink to be of use.
        mock.patch("megatron.core.distributed.param_and_grad_buffer.nccl_allocator").start()
        self.pinned, pin = [], pinned._pin
        pinned._pin = lambda nbytes, device: (self.pinned.append(nbytes), pin(nbytes, device))[1]

    def start(self, mode, plan, roles, settings):
        """`settings` may have `engine`, `optimizer`, `checkpoint` and `frozen`."""
        self.log.buffer.clear()
        self.pinned.clear()
        self.trainers = {role: self._build(role, mode, settings) for role in roles}
        for role, trainer in self.trainers.items():
            trainer.metered_as = role
        self.offloader = Offloader(offload.stores_of(self.trainers), plan, offload.meter())
        return self.sync()

    def _build(self, role, mode, settings):
        attention = {"attn_implementation": "sdpa"}
        model = configs.HFModelConfig(path=str(self.folder), override_config=attention, use_remove_padding=False)
        model.model_type = "value_model" if role == "critic" else "language_model"
        flags = dict.fromkeys(("param_offload", "optimizer_offload"), mode != "auto")
        engine = configs.McoreEngineConfig(
            **{"vanilla_mbridge": False, "forward_only": role == "ref", **flags, **settings.get("engine", {})},
            override_transformer_config=dict(MEGATRON_WITHOUT_FUSIONS),
        )
        optimizer = configs.McoreOptimizerConfig(lr=1e-2, total_training_steps=10, **settings.get("optimizer", {}))
        contents = ["model", "optimizer", "extra"]
        saved = CheckpointConfig(save_contents=contents, load_contents=contents, **settings.get("checkpoint", {}))
        trainer = new_engine("megatron", mode, model, engine, optimizer, saved)
        if "frozen" in settings:
            configure = trainer._build_tf_config

            def freeze(chunks):
                for chunk in chunks:
                    for name, parameter in chunk.named_parameters():
                        parameter.requires_grad_(settings["frozen"] not in name)
                return chunks

            trainer._build_tf_config = lambda: (configure(), trainer.provider.register_pre_wrap_hook(freeze))
        trainer.initialize()
        return trainer

    def step(self, number, fails=False, trains_actor=True, save_to=None):
        """Returns a digest of what each pass saw, of the optimizers' state, and of the export."""
        self.offloader.after_sleep()
        seen = [self._score(self.trainers[role]) for role in ("actor", "ref", "critic") if role in self.trainers]
        for role in ("critic", "actor") if trains_actor else ("critic",):
            if role in self.trainers:
                with suppress(InterruptedError):
                    self._train(self.trainers[role], number, fails, seen)
        if save_to:
            self.checkpoint("save", save_to)
        return [*seen, *self.sync()]

    def validate(self):
        """With a reward model on the same GPUs, verl has the engine sleep and syncs again, with no pass in between."""
        self.offloader.after_sleep()
        return self.sync()

    def sync(self, engine_needs=0):
        """As verl's worker and our adapter do it."""
        actor = self.trainers["actor"]
        self.offloader.before_sync(self.group, 0, engine_needs)
        self.beside_the_sync = self.on_device()
        exported = digest(tensor for _, tensor in actor.get_per_tensor_param(base_sync_done=True)[0])
        self.offloader.after_sync()
        if actor.is_param_offload_enabled:
            actor.to("cpu", model=True, optimizer=False, grad=False)
        self.offloader.end_update()
        trained = [trainer for trainer in self.trainers.values() if trainer.optimizer]
        return [exported, *(digest(optimizer_state(trainer)) for trainer in trained)]

    def write_in_every_mode(self):
        """As a user's code may, such as a moving average in the reference. Gives what each write leaves."""
        seen = []
        for role, mode in (("ref", "eval_mode"), ("actor", "eval_mode"), ("actor", "train_mode"), ("ref", None)):
            if mode is None:
                self._score(self.trainers["actor"])  # which may start to fetch the reference
            with getattr(self.trainers[role], mode)() if mode else nullcontext():
                for parameter in parameters(self.trainers[role]):
                    parameter.data.mul_(0.5)
            seen += [self.sync(), self._score(self.trainers[role])]
        with self.trainers["actor"].eval_mode():  # while the reference is on its way
            for parameter in parameters(self.trainers["ref"]):
                parameter.data.mul_(0.5)
        seen += [self.sync(), self._score(self.trainers["ref"])]
        return [*seen, self.sync()]

    def checkpoint(self, action, folder):
        for role, trainer in self.trainers.items():
            if role != "ref":
                getattr(trainer, f"{action}_checkpoint")(str(folder / role))

    def save_as(self, role, folder):
        self._build(role, "flags", {}).save_checkpoint(str(folder))

    def resume_without_learning(self, folder, contents):
        """Gives a digest of the export."""
        actor = self.trainers["actor"]
        actor.checkpoint_mananager.checkpoint_load_contents = contents
        self.checkpoint("load", folder)
        for group in actor.optimizer.param_groups:
            group["lr"] = 0.0
        return self.sync()[0]

    def on_device_in_a_save(self):
        """verl's own asynchronous save does not run on this megatron-core."""
        actor, seen = self.trainers["actor"], []
        actor.checkpoint_mananager.save_checkpoint = lambda **_: seen.append(self.on_device())
        actor.save_checkpoint("unused")
        return seen[0]

    def on_device(self):
        stores = offload.stores_of(self.trainers)
        return {(role, kind) for role, store in stores.items() for kind in store.kinds if store.device_bytes(kind)}

    def facts(self):
        pinned._pinner.submit(int).result()
        offloaded = 0
        for trainer in self.trainers.values():
            offloaded += sum(parameter.nbytes for parameter in parameters(trainer))
            offloaded += sum(tensor.nbytes for tensor in optimizer_state(trainer)) if trainer.optimizer else 0
        return SimpleNamespace(
            on_device=self.on_device(),
            beside_the_sync=self.beside_the_sync,
            offloadable=offload.offloadable_parts(self.trainers),
            pinned=list(self.pinned),
            offloaded=offloaded,
            frozen=sum(not parameter.requires_grad for parameter in parameters(self.trainers["actor"])),
            warnings=[record.getMessage() for record in self.log.buffer if record.levelno >= logging.WARNING],
        )

    def _score(self, trainer):
        with trainer.eval_mode():
            self._begin_forward(trainer)
            return digest(parameters(trainer))

    def _train(self, trainer, number, fails, seen):
        """Nested as verl's `train_mini_batch` nests it. The gradients are made up, from all the parameters."""
        with trainer.train_mode():
            for mini_batch in range(2):
                with trainer.train_mode(disable_auto_offload=True):
                    trainer.optimizer_zero_grad()
                    self._begin_forward(trainer)
                    seen.append(digest(parameters(trainer)))
                    draw = torch.Generator().manual_seed(100 * number + 10 * mini_batch + dist.get_rank())
                    loss = 0
                    for parameter in parameters(trainer):
                        target = torch.randn(parameter.shape, generator=draw).to(self.device)
                        loss += (parameter - target).square().sum()
                    loss.backward()
                    finalize_model_grads(trainer.module)
                    if fails and mini_batch == fails - 1:
                        raise InterruptedError
                    trainer.optimizer_step()

    def _begin_forward(self, trainer):
        for chunk in trainer.module:
            for module, handle in getattr(chunk, "remove_forward_pre_hook_handles", {}).items():
                module._forward_pre_hooks[handle.id](module)
