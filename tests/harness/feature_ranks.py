"""Trainer and engine ranks for LoRA, vision towers and draft models."""

import copy
from types import SimpleNamespace

import torch
from sglang.srt.configs.model_config import ModelConfig

from harness.engine_rank import EngineRank
from harness.oracle import bits, tensors_of
from harness.stepping_ranks import save_weights
from harness.trainer_rank import FsdpRank, MegatronRank
from verl_sglang_fast.glue.sglang import scheduler


class DraftingEngineRank(EngineRank):
    """As SGLang's EAGLE worker builds a draft model and calls a loader. Releases differ in which goes first."""

    draft, requests = None, 0

    def _draft_for(self, target):
        own = copy.deepcopy(self.config)  # a draft's config renames the architecture in a cached one
        self.config = ModelConfig.from_server_args(self.server_args, is_draft_model=True)
        draft, self.config = self._build(), own
        draft.set_embed_and_head(*target.get_embed_and_head())
        return draft

    def _call_loader(self, named_tensors):
        models = [self.model, self.draft]
        if not self.requests:
            for model in models:
                runner = SimpleNamespace(model=model, is_draft_worker=model is self.draft)
                scheduler.note_runner(lambda runner: None, runner)
        self.requests += 1
        for model in models if self.requests % 2 else reversed(models):
            scheduler.load_with_draft(model, named_tensors)

    def load_reference(self, folder):
        super().load_reference(folder)
        self.draft = self.draft or self._draft_for(self.model)
        target = self._build()
        fresh = self._draft_for(target)
        for model in (target, fresh):
            model.load_weights(self._weights_in(folder))
        self.expected["draft", folder] = {name: bits(tensor) for name, tensor in tensors_of(fresh).items()}

    def wrong(self, folder):
        expected = self.expected["draft", folder]
        stale = [
            name for name, tensor in tensors_of(self.draft).items() if not torch.equal(bits(tensor), expected[name])
        ]
        return super().wrong(folder) + stale


class FsdpLoraRank(FsdpRank):
    def step(self, mini_batches):
        for parameter in self.engine.module.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter.data, std=0.1)

    def save_next_forwards_weights(self, folder):
        weights = self.engine.get_per_tensor_param(base_sync_done=True)[0]
        save_weights(((name, tensor.bfloat16()) for name, tensor in weights), folder)


class FrozenTowerRank(MegatronRank):
    def build(self, model_config, layout):
        from megatron.bridge.models.qwen_vl.qwen25_vl_provider import Qwen25VLModelProvider

        provide = Qwen25VLModelProvider.provide

        def frozen(provider, *args, **kwargs):
            model = provide(provider, *args, **kwargs)
            model.visual.requires_grad_(False)
            return model

        Qwen25VLModelProvider.provide = frozen
        return super().build(model_config, layout)

    def frozen(self):
        return [name for name, parameter in self.named("parameters") if not parameter.requires_grad]
