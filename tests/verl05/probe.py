"""Asks verl 0.5.0 what needs no model and no process group."""

import functools
import importlib
import json

from verl05.jobs import FAST, MEGATRON, ROLLOUT, compose


class Probe:
    def __init__(self):
        importlib.import_module("verl_sglang_fast")  # as external_lib does

    def build_model(self, trainer, overrides):
        kind = importlib.import_module(f"verl.workers.{trainer}_workers").ActorRolloutRefWorker
        worker = object.__new__(kind)
        worker.config = compose(overrides).actor_rollout_ref
        worker._build_model_optimizer()

    def async_servers(self, name):
        modules = map(
            importlib.import_module, ("verl.workers.rollout.async_server", "verl.experimental.agent_loop.agent_loop")
        )
        return [module.async_server_class(rollout_backend=name).__ray_metadata__.class_name for module in modules]

    def budget(self, folder):
        budget = self._deepseek_v3(folder, nodes=2, parameters=1 << 30).budget()
        parts = {
            name: {part.name: part.nbytes for part in usage.parts} for name, usage in budget.tightest.phases.items()
        }
        return budget.job.engine.weights / 2**30, budget.job.engine.token_bytes, parts

    def remedy(self, folder, nodes, parameters):
        return self._deepseek_v3(folder, nodes, parameters).remedy()

    def _deepseek_v3(self, folder, nodes, parameters):
        """With one engine over all GPUs. Each rank trains that many `parameters`."""
        from verl_sglang_fast.glue.sglang.v04.meta_model import measure
        from verl_sglang_fast.glue.verl.autotune.tuner import Tuner
        from verl_sglang_fast.glue.verl05.config import parse_workers_config
        from verl_sglang_fast.memory.inputs import GpuSnapshot, ParameterCounts
        from verl_sglang_fast.portable.published_models import PUBLISHED

        fields = {**PUBLISHED["DeepSeek-V3"], "architectures": ["DeepseekV3ForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(fields))
        offload = [f"{MEGATRON}.{what}_offload=True" for what in ("param", "optimizer")]
        job = compose([*FAST, *offload, f"trainer.nnodes={nodes}", f"{ROLLOUT}.tensor_model_parallel_size={8 * nodes}"])
        gpu = GpuSnapshot("host", 140 << 30, parameters={"actor": ParameterCounts(parameters, layers=4)})
        spec = parse_workers_config(job.actor_rollout_ref, 1)
        return Tuner(spec, [gpu] * 8 * nodes, fields, functools.partial(measure, str(folder)))

    def public_manager(self):
        from verl_sglang_fast.glue.verl05.manager import FastMegatronSGLangShardingManager

        return [kind.__name__ for kind in FastMegatronSGLangShardingManager.__mro__[:2]]
