"""A real SGLang server, to compare what it allocates with what the budget predicts."""

import asyncio
import gc
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import requests
import torch

from harness.footprints import OTHERS
from harness.jobs import ROLLOUT, verl_job
from verl_sglang_fast.cli.bench.model_config import write_config
from verl_sglang_fast.cli.bench.server import HOST, PROBE, Server
from verl_sglang_fast.glue.sglang.meta_model import measure_engine
from verl_sglang_fast.glue.verl.autotune.tuner import Tuner
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl09.rollout.server import FastHttpServer
from verl_sglang_fast.memory.estimates import engine_process
from verl_sglang_fast.memory.inputs import GpuSnapshot
from verl_sglang_fast.memory.job import GIB
from verl_sglang_fast.portable.published_models import PUBLISHED


class SizedServer:
    """All sizes are in GiB."""

    def __init__(self, name, scratch, changes=None):
        os.environ["TMPDIR"] = str(scratch)
        self.folder = scratch / "model"
        fields = {**(PUBLISHED | OTHERS)[name], "max_position_embeddings": 32768, **(changes or {})}
        write_config(name, fields, self.folder)
        self.fields = json.loads((self.folder / "config.json").read_text())

    def predicted_and_allocated(self):
        """On a GPU. The workload could fill any card, so the fraction alone sizes the cache."""
        job = verl_job(f"{ROLLOUT}.tensor_model_parallel_size=1", "data.max_response_length=30000")
        free, total = torch.cuda.mem_get_info()
        budget = Tuner(
            parse_job(job), [GpuSnapshot("here", total, free)], self.fields, lambda a: measure_engine(self.folder, a)[1]
        ).budget()
        decision = budget.tightest
        assert not decision.capped
        predicted = {"weights": budget.job.engine.weights / GIB, "pools": budget.kv_bytes(decision) / GIB}
        allocated = self._allocated("cuda", decision.fraction)
        return predicted, {name: allocated[name] for name in predicted}

    def two_ranks(self, groups):
        """Each has a part of one GPU. SGLang sees only PyTorch's memory in it, so the processes' own is not checked."""
        card = int(0.4 * torch.cuda.mem_get_info()[1])
        layout = f"{ROLLOUT}.tensor_model_parallel_size={2 // groups}", f"{ROLLOUT}.data_parallel_size={groups}"
        attention = f"+{ROLLOUT}.engine_kwargs.sglang.enable_dp_attention={groups > 1}"
        job = verl_job(*layout, attention, f"{ROLLOUT}.gpu_memory_utilization=0.8", "trainer.n_gpus_per_node=2")
        free = card + engine_process(2)
        snapshots = [GpuSnapshot("here", free, free)] * 2
        budget = Tuner(parse_job(job), snapshots, self.fields, lambda a: measure_engine(self.folder, a)[1]).budget()
        decision = budget.tightest
        predicted = {"weights": budget.job.engine.weights / GIB, "pools": budget.kv_bytes(decision) / GIB}
        folders = [str(Path(__file__).with_name("shared_gpu")), *os.environ["PYTHONPATH"].split(os.pathsep)]
        folders.insert(0, folders.pop(1))  # the portable stack's `sitecustomize` runs the next one, and must be first
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
        os.environ.update(TEST_SHARED_GPU="0", TEST_CARD_BYTES=str(card), CUDA_VISIBLE_DEVICES="0,1")
        os.environ["TEST_LISTED_GPUS"] = "0,1"
        ranks = {"tp_size": 2, "dp_size": groups, "enable_dp_attention": groups > 1, "disable_custom_all_reduce": True}
        with mock.patch.object(Server, "probe"):  # it asks only one rank
            allocated = self._allocated("cuda", 0.8, **ranks, enable_memory_saver=False)
        return {**predicted, "tokens": decision.tokens}, allocated

    def pools_on_the_cpu(self, fraction):
        """The host's free memory is never steady, so the prediction is for as many tokens as the server chose."""
        allocated = self._allocated("cpu", fraction)
        footprint = measure_engine(self.folder, {"tp_size": 1, "max_running_requests": 64, "device": "cpu"})[1]
        return (footprint.fixed_cache + allocated["tokens"] * footprint.token_bytes) / GIB, allocated["pools"]

    def pools_that_wake(self):
        """By the server actor's reading of the last server's report."""
        manager = SimpleNamespace(get_internal_state=mock.AsyncMock(return_value=[self.state]), context_len=0)
        return asyncio.run(FastHttpServer.allocated(SimpleNamespace(tokenizer_manager=manager)))[1] / GIB

    def _allocated(self, device, fraction, **changes):
        loader, answer = f"{__name__}.{write_sizes.__name__}", self.folder.parent / "sizes.json"
        sizes = {"mem_fraction_static": fraction, "max_total_tokens": None, **changes}
        if "sliding_window" in self.fields:  # SGLang starts gpt-oss with no back end that the CPU has. Nothing runs.
            sizes["attention_backend"] = "triton"
        server = Server(self.folder, device, False, custom_weight_loader=[PROBE, loader], **sizes)
        try:
            server.wait_until_up()
            server.client.call_loader(loader, [str(answer)] * changes.get("tp_size", 1), flush_cache=False).finish()
            info = requests.get(f"http://{HOST}:{server.port}/server_info", timeout=60).json()
            self.state = info["internal_states"][0]
        finally:
            server.stop()
        return json.loads(answer.read_text())


def write_sizes(model, named_tensors):
    """It runs in the scheduler, because SGLang's own report leaves out the pool for recurrent state."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    (runner,) = (each for each in gc.get_objects() if type(each) is ModelRunner)
    state = getattr(runner.req_to_token_pool, "mamba_pool", None)
    pools = runner.token_to_kv_pool.mem_usage + (state.mem_usage if state else 0)
    sizes = {"weights": runner.weight_load_mem_usage, "pools": float(pools), "tokens": int(runner.max_total_num_tokens)}
    if runner.tp_rank == 0:
        Path(named_tensors[0][0]).write_text(json.dumps(sizes))
