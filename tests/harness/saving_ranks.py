"""Trainer ranks whose libraries can be made to write a faulty checkpoint."""

import inspect
import os
import threading
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
from verl.trainer.config import CheckpointConfig
from verl.utils.checkpoint import megatron_checkpoint_manager

from harness import trainer_rank


def without(state, part):
    return {name: value for name, value in state.items() if part not in name}


def leave_out_a_shard():
    save = megatron_checkpoint_manager.save_dist_checkpointing

    def faulty(sharded_state_dict, **settings):
        if "model" in sharded_state_dict:
            sharded_state_dict = {"model": without(sharded_state_dict["model"], "linear_proj")}
        return save(sharded_state_dict, **settings)

    return mock.patch.object(megatron_checkpoint_manager, "save_dist_checkpointing", faulty)


def cut_shards_short():
    save = megatron_checkpoint_manager.save_dist_checkpointing

    def faulty(ckpt_path, **settings):
        save(ckpt_path=ckpt_path, **settings)
        for path in Path(ckpt_path).glob(f"__{torch.distributed.get_rank()}_*"):
            os.truncate(path, path.stat().st_size // 2)

    return mock.patch.object(megatron_checkpoint_manager, "save_dist_checkpointing", faulty)


def leave_out_a_parameter():
    save = torch.save
    return mock.patch.object(torch, "save", lambda state, path: save(without(state, "o_proj"), path))


def cut_archives_short():
    save = torch.save

    def faulty(state, path):
        save(state, path)
        os.truncate(path, os.path.getsize(path) // 2)

    return mock.patch.object(torch, "save", faulty)


def leave_out_a_tensor():
    write = safetensors.torch.serialize_file

    def faulty(tensors, *args, **kwargs):
        return write(without(tensors, "o_proj"), *args, **kwargs)

    return mock.patch.object(safetensors.torch, "serialize_file", faulty)


def hold_each_write_until_another_begins():
    save, both = torch.save, threading.Barrier(2, timeout=20)

    def held(state, path):
        both.wait()
        save(state, path)

    return mock.patch.object(torch, "save", held)


class Saving:
    def save_only_the_last(self, folder, contents, fault=None):
        manager = getattr(self.engine, "checkpoint_manager", None) or self.engine.checkpoint_mananager
        manager.checkpoint_save_contents = manager.checkpoint_load_contents = contents
        with globals()[fault]() if fault else nullcontext():
            self.checkpoint("save", folder, max_ckpt_to_keep=1)


class MegatronRank(Saving, trainer_rank.MegatronRank):
    def add_a_quantizer(self):
        from modelopt.torch.quantization.nn import TensorQuantizer

        self.engine.module[0].module.module.decoder.layers[0].mlp.linear_fc2.weight_quantizer = TensorQuantizer()


class DistributedRank(MegatronRank):
    def __init__(self, *args):
        super().__init__(*args)
        self.engine.checkpoint_mananager.use_dist_checkpointing = True  # as a setting, it would load from shards too


class FsdpRank(Saving, trainer_rank.FsdpRank):
    def build(self, model_config, layout):
        from torch.distributed.fsdp import _init_utils
        from verl.workers.engine.fsdp import transformer_impl

        _init_utils._sync_module_params_and_buffers = mock.Mock()  # FSDP1 does that only on a GPU
        transformer_impl.load_fsdp_model_to_gpu = mock.Mock()  # and this names a device by its number
        return super().build(model_config, layout)

    def save_only_the_last(self, *args):
        for parameter in self.engine.module.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for group in self.engine.optimizer.param_groups:
            group["weight_decay"] = 0  # so that the step changes no weight
        self.engine.optimizer.step()  # Adam has no moments before its first step
        super().save_only_the_last(*args)

    def save_as_verl_does(self, folder):
        manager = self.engine.checkpoint_manager
        inspect.unwrap(type(manager).save_checkpoint)(manager, str(folder))


class FsdpWithATrainedNormRank(FsdpRank):
    checkpoint_config = CheckpointConfig(save_lora_only=True)

    def build(self, model_config, layout):
        engine = super().build(model_config, layout)
        add_adapter = engine._build_lora_module

        def with_a_trained_norm(module):
            module = add_adapter(module)
            module.get_base_model().model.norm.requires_grad_(True)
            return module

        engine._build_lora_module = with_a_trained_norm
        return engine

    def train_and_score(self):
        for parameter in self.engine.module.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        return self.score()

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16)
    def score(self):
        logits = self.engine.module(torch.arange(8)[None]).logits.float().tolist()
        getattr(self.engine.module, "reshard", lambda: None)()
        return logits
