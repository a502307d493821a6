"""verl's own saves for TorchTitan and Automodel, with their real checkpointers. Neither trainer can be built here."""

import importlib
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM


class Saver:
    def __init__(self, folder):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.folder, self.model = str(folder), AutoModelForCausalLM.from_pretrained(folder)

    def save(self, path, ours):
        from verl_sglang_fast.glue.verl09.trainer.registry import subclass_of

        verls = self.verls_class()
        engine = object.__new__(subclass_of(verls, "stock") if ours else verls)
        engine._is_offload_param, engine.optimizer = False, None
        self.complete(engine)
        engine.save_checkpoint(str(path), None, 7, max_ckpt_to_keep=None)

    def hide_a_weight(self):
        self.model.register_state_dict_post_hook(lambda _, state, *rest: state.__delitem__("model.norm.weight"))


class TorchTitan(Saver):
    def verls_class(self):
        # verl follows a nightly build, which has this module where no release does.
        moved = importlib.import_module("torchtitan.components.optimizer.lr_scheduler")
        sys.modules["torchtitan.components.lr_scheduler"] = moved
        sys.modules["torchtitan.train"] = SimpleNamespace(Trainer=None)  # it needs a newer PyTorch
        return importlib.import_module("verl.workers.engine.torchtitan.transformer_impl").TorchTitanEngine

    def complete(self, engine):
        from torchtitan.components.checkpoint import CheckpointManager

        moments = {"moments": torch.zeros(1 << 20)}
        states = {"optimizers": moments, "lr_schedulers": {}, "dataloader": {}, "states": {}, "sd_adapter": None}
        engine.module = [self.model]
        engine.checkpointer = CheckpointManager(
            CheckpointManager.Config(enable=True), model_parts=[self.model], **states
        )


class Automodel(Saver):
    def verls_class(self):
        self.module = importlib.import_module("verl.workers.engine.automodel.transformer_impl")
        self.module.load_automodel_model_to_gpu = lambda model: None
        for name in ("dp", "tp", "pp"):
            setattr(self.module, f"get_{name}_rank", lambda *args, **kwargs: 0)
        return self.module.AutomodelEngine

    def complete(self, engine):
        engine.module, engine.model_config = self.model, SimpleNamespace(path=self.folder)
        engine.device_mesh = engine.moe_mesh = None
        engine._build_checkpointer()
