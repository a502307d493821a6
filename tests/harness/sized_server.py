"""A real SGLang server of a full-size model, launched with the fraction that the budget chose."""

import os

import requests
import torch

from harness.jobs import ROLLOUT, verl_job
from verl_sglang_fast.cli.bench.model_config import write_config
from verl_sglang_fast.cli.bench.server import HOST, Server
from verl_sglang_fast.integrations.sglang.meta_model import measure_engine
from verl_sglang_fast.integrations.verl.autotune.tuner import Tuner
from verl_sglang_fast.integrations.verl.config import parse_job
from verl_sglang_fast.memory.inputs import GpuSnapshot
from verl_sglang_fast.memory.job import GIB
from verl_sglang_fast.portable.published_models import PUBLISHED


class SizedServer:
    def __init__(self, name, scratch):
        os.environ["TMPDIR"] = str(scratch)
        self.folder, self.fields = scratch / "model", {**PUBLISHED[name], "max_position_embeddings": 32768}
        write_config(name, self.fields, self.folder)

    def predicted_and_allocated(self):
        """In GiB. The workload could fill any card, so the fraction alone sizes the KV cache."""
        job = verl_job(f"{ROLLOUT}.tensor_model_parallel_size=1", "data.max_response_length=30000")
        free, total = torch.cuda.mem_get_info()
        budget = Tuner(
            parse_job(job), [GpuSnapshot("here", total, free)], self.fields, lambda a: measure_engine(self.folder, a)[1]
        ).budget()
        decision = budget.tightest
        assert not decision.capped
        server = Server(self.folder, "cuda", False, mem_fraction_static=decision.fraction, max_total_tokens=None)
        try:
            server.wait_until_up()
            state = requests.get(f"http://{HOST}:{server.port}/server_info", timeout=60).json()["internal_states"][0]
        finally:
            server.stop()
        predicted = {"weight": budget.job.engine.weights / GIB, "kvcache": budget.kv_bytes(decision) / GIB}
        return predicted, {name: state["memory_usage"][name] for name in predicted}
