"""Ranks that also know the families whose config classes come only with their published folders."""

from types import SimpleNamespace
from unittest import mock

import torch
from megatron.bridge.models.conversion.param_mapping import AutoMapping
from transformers import CONFIG_MAPPING, AutoConfig, DeepseekV3Config, PretrainedConfig

from harness import engine_rank, trainer_rank, verl_config

MARKS = {
    "tensor_model_parallel": False,
    "partition_dim": -1,
    "partition_stride": 1,
    "sequence_parallel": False,
    "allreduce": True,
}
"""How a parameter is sharded and reduced, and what Megatron assumes where a mark is absent."""


class Block(dict):
    """One layer's entry in a DeciLM config, which is read by attribute and written as JSON."""

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return SimpleNamespace(**self[name])


class DeciLMConfig(PretrainedConfig):
    model_type = "nemotron-nas"

    def __init__(self, block_configs=(), **fields):
        super().__init__(block_configs=list(map(Block, block_configs)), **fields)


AutoConfig.register("nemotron-nas", DeciLMConfig)
AutoConfig.register("kimi_k2", type("KimiConfig", (DeepseekV3Config,), {"model_type": "kimi_k2"}), exist_ok=True)
for model_type in ("mimo_v2_flash", "sarvam_mla", "sarvam_moe"):
    if model_type not in CONFIG_MAPPING:
        AutoConfig.register(model_type, type("PlainConfig", (PretrainedConfig,), {"model_type": model_type}))


VerlConfig = verl_config.VerlConfig


class EngineRank(engine_rank.EngineRank):
    def __init__(self, *args):
        # For sparse attention, SGLang asks the GPU which kernels to pick.
        with mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)):
            super().__init__(*args)

    def _build(self):
        return make_missing_tensors(super()._build())


def make_missing_tensors(model):
    if type(model).__name__ == "SarvamMLAForCausalLM":
        model.load_weights([])  # only a load makes its `w_kc`, so it cannot start from dummy weights
    return model


class MegatronRank(trainer_rank.MegatronRank):
    def parameter_table(self):
        """Each parameter in order, with what Megatron and the bridges read of it."""
        return {
            name: {
                "shape": tuple(parameter.shape),
                "dtype": parameter.dtype,
                **{mark: getattr(parameter, mark, default) for mark, default in MARKS.items()},
                "mapped as": self._mapped_as(name),
            }
            for name, parameter in self.named("parameters")
        }

    def _mapped_as(self, name):
        """Megatron-Bridge looks at a layer's class and attributes to see how its parameters are sharded."""
        (chunk,) = self.engine.module
        layer = chunk.module.get_submodule(name.rpartition(".")[0])
        try:
            return AutoMapping(name, name)._detect_parallelism_type(layer)
        except ValueError:
            return None
