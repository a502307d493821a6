"""A real SGLang server, and verl's adapter and ours in front of it."""

import asyncio
import json
import os
import shutil
import time
from pathlib import Path

import requests
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from verl.workers.config import CheckpointEngineConfig

from harness import inside_server
from harness.faults import usage
from harness.toy import Holder
from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.bench.contenders import ServerAdapter, verl_adapter
from verl_sglang_fast.cli.bench.server import HOST, PROBE, Server
from verl_sglang_fast.integrations.sglang.client import as_named_tensors
from verl_sglang_fast.integrations.verl.v09.adapter import FastServerAdapter
from verl_sglang_fast.kernels.checksum import differing
from verl_sglang_fast.sender.trainer import Trainer


class RealServer:
    """The trainer is a plain list of tensors here, since these tests are about the engine."""

    def __init__(self, device, folder, scratch, arguments):
        os.environ.update(RANK="0", RAY_LOCAL_WORLD_SIZE="1", TMPDIR=str(scratch))
        self.device = device
        self.model = shutil.copytree(folder, scratch / "model")
        self.answers = scratch / "answers"
        self.server = Server(self.model, device, False, custom_weight_loader=[PROBE, inside_server.LOADER], **arguments)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.weights = dict(sorted(self._read(folder).items()))
        self.holder = Holder({f"w{number}": tensor for number, tensor in enumerate(self.weights.values())})
        self.server.wait_until_up()
        self.run = asyncio.new_event_loop().run_until_complete

    def _read(self, folder):
        return load_file(Path(folder, "model.safetensors"), device=self.device)

    def use(self, path, bucket_mb, rollout=None):
        """`path` is one of ours, or "stock". `rollout` has more of verl's settings."""
        where = self.model, self.server, self.device
        if path == "stock":
            buckets = CheckpointEngineConfig(update_weights_bucket_megabytes=bucket_mb)
            self.adapter = verl_adapter(ServerAdapter, *where, checkpoint_engine=buckets)
        else:
            options = {ROLLOUT_NAME: {"path": path, "bucket_mb": bucket_mb}}
            self.adapter = verl_adapter(FastServerAdapter, *where, custom=options, **(rollout or {}))
            self.adapter.connect(Trainer([self.holder], self.weights.items), HOST, self.server.port, None)

    def train(self, folder, only=""):
        with torch.no_grad():
            for name, tensor in self._read(folder).items():
                if only in name:
                    self.weights[name].copy_(tensor)

    def sync(self, sleep):
        if sleep:
            self.run(self.adapter.release())
            self.run(self.adapter.resume(tags=["weights"]))
        self.run(self.adapter.update_weights(iter(self.weights.items())))
        if sleep:
            self.run(self.adapter.resume(tags=["kv_cache"]))
        return self.adapter.last_switch()[2] if isinstance(self.adapter, FastServerAdapter) else None

    def switch(self, keep_weights):
        self.adapter.sleep_level = 1 if keep_weights else 2
        self.sync(sleep=True)

    def timed_switches(self, count):
        times = []
        for _ in range(count):
            started = time.perf_counter()
            self.sync(sleep=True)
            times.append(time.perf_counter() - started)
        return times

    def holdings(self):
        return [usage(), *self.inside("holdings")]

    def inside(self, action, *details):
        """What a function of `inside_server` returns for each model: the draft, if any, and then the target."""
        self.answers.write_text("")
        order = as_named_tensors(json.dumps([str(self.answers), action, *details]))
        body = {"serialized_named_tensors": [order], "load_format": inside_server.LOADER}
        requests.post(f"http://{HOST}:{self.server.port}/update_weights_from_tensor", json=body).raise_for_status()
        return list(map(json.loads, self.answers.read_text().splitlines()))

    def logprobs(self):
        """Of some tokens after a prompt that the prefix cache holds from the last call."""
        body = {
            "input_ids": list(range(10, 40)),
            "sampling_params": {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True},
            "return_logprob": True,
        }
        answer = requests.post(f"http://{HOST}:{self.server.port}/generate", json=body, timeout=300).json()
        return [pair[:2] for pair in answer["meta_info"]["output_token_logprobs"]]

    def against_one_call(self):
        """Load the same weights in one call. Returns the tensors that this changed."""
        before = self.server.probe("checksum").digests
        self.use("stock", 1024)
        self.sync(sleep=False)
        return differing(before, self.server.probe("checksum").digests)
