"""An engine that runs forward passes in SGLang's own model runner, and trainers that save what they sync."""

import socket
import threading
from pathlib import Path

from safetensors.torch import load_file
from sglang import bench_one_batch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers.scheduler import initialize_mamba_selective_state_update_backend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from verl.trainer.config import CheckpointConfig

from harness import engine_rank, family_ranks, trainer_rank
from verl_sglang_fast.glue.sglang import plugin, process_state
from verl_sglang_fast.glue.sglang.arguments import make_server_args, with_our_server_args
from verl_sglang_fast.portable.environment import sglang_arguments

PROMPTS = [list(range(10, 40)), list(range(100, 117))]


class Runner:
    """As SGLang starts it from a folder, with none of our hooks."""

    def __init__(self, device, folder, extra, load_format="auto"):
        graphs = {"disable_cuda_graph": device == "cpu", "cuda_graph_max_bs": len(PROMPTS)}
        sizes = {
            "max_total_tokens": 1024,
            "max_running_requests": 8,
            "max_mamba_cache_size": 64,
            "mem_fraction_static": 0.8,
        }
        arguments = with_our_server_args({**sglang_arguments(device), **graphs, **sizes, **extra})
        arguments = make_server_args(model_path=str(folder), load_format=load_format, **arguments)
        process_state.set_up_moe(arguments)
        initialize_mamba_selective_state_update_backend(arguments)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        ranks = {
            "gpu_id": 0,
            "tp_rank": 0,
            "tp_size": 1,
            "moe_ep_rank": 0,
            "moe_ep_size": 1,
            "pp_rank": 0,
            "pp_size": 1,
        }
        config = ModelConfig.from_server_args(arguments)
        self.runner = ModelRunner(config, 0.8, nccl_port=port, server_args=arguments, **ranks)
        self.model = self.runner.model

    def logits(self):
        """Of a prefill and of two steps of decoding."""
        self.runner.req_to_token_pool.clear()
        self.runner.token_to_kv_pool_allocator.clear()
        requests = bench_one_batch.prepare_synthetic_inputs_for_latency_test(2, 0, [*map(list, PROMPTS)])
        tokens, logits, batch = bench_one_batch.extend(requests, self.runner)
        found = [logits.float().tolist()]
        for _ in range(2):
            tokens, logits = bench_one_batch.decode(tokens, batch, self.runner)
            found.append(logits.float().tolist())
        return found


class EngineRank(Runner, engine_rank.EngineRank):
    """As a job starts it: on dummy weights, with our hooks."""

    def __init__(self, device, folder, layout, rank, store, door):
        plugin.enable()
        load_plugins()
        super().__init__(device, folder, layout.extra, "dummy")
        family_ranks.make_missing_tensors(self.model)
        self.pool, self.idle = None, threading.Event()
        threading.Thread(target=self._answer, args=(door,), daemon=True).start()

    def load_reference(self, folder):
        """Another process is the reference here."""


class Saving:
    def save(self, folder):
        """Gives the checkpoint's Hugging Face folder."""
        self.engine.save_checkpoint(str(folder))
        return next(Path(folder).glob("**/*.safetensors")).parent


class MegatronRank(Saving, family_ranks.MegatronRank):
    pass


class FsdpRank(Saving, trainer_rank.FsdpRank):
    checkpoint_config = CheckpointConfig(save_contents=["hf_model"])


class FsdpBesideTheBridgeRank(FsdpRank):
    def build(self, model_config, layout):
        import megatron.bridge  # noqa: F401  (it registers its own code for some models with transformers)

        return super().build(model_config, layout)

    def unlike(self, folder):
        held = dict(self.engine.export())
        files = load_file(Path(folder) / "model.safetensors")
        return [name for name, tensor in files.items() if not held[name].to(tensor).equal(tensor)]
