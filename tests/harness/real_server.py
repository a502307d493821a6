"""A real SGLang server, and verl's adapter and ours in front of it."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import requests
from verl.workers.config import CheckpointEngineConfig

from harness.bare_server import BareServer
from harness.standalone_ranks import Worker
from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.bench.contenders import ServerAdapter, connect, verl_adapter
from verl_sglang_fast.cli.bench.server import HOST
from verl_sglang_fast.glue.verl09.rollout.adapter import FastServerAdapter
from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import Replica
from verl_sglang_fast.kernels.checksum import differing
from verl_sglang_fast.options import Options
from verl_sglang_fast.sender.trainer import Trainer


class RealServer(BareServer, Worker):
    def __init__(self, *args):
        super().__init__(*args)
        self.run = asyncio.new_event_loop().run_until_complete

    def use(self, path, bucket_mb, rollout=None):
        """`path` is one of ours, or "stock". `rollout` has more of verl's settings."""
        where = self.model, self.server, self.device
        if path == "stock":
            buckets = CheckpointEngineConfig(update_weights_bucket_megabytes=bucket_mb)
            self.adapter = verl_adapter(ServerAdapter, *where, checkpoint_engine=buckets)
        else:
            options = {ROLLOUT_NAME: {"path": path, "bucket_mb": bucket_mb}}
            self.adapter = verl_adapter(FastServerAdapter, *where, custom=options, **(rollout or {}))
            connect(self.adapter, Trainer([self.holder], self.weights.items), self.server)

    def sync(self, sleep):
        if sleep:
            self.run(self.adapter.release())
            self.run(self.adapter.resume(tags=["weights"]))
        self.run(self.adapter.update_weights(iter(self.weights.items())))
        if sleep:
            self.run(self.adapter.resume(tags=["kv_cache"]))
        return self.adapter.last_switch().report if isinstance(self.adapter, FastServerAdapter) else None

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

    def attach(self):
        self.checkpoint_engine.receive_into(self.server.client, Replica(1, Options("direct", 1)), None)

    def receive(self):
        return self.checkpoint_engine.sync(())

    def generate(self, tokens, count, meanwhile=lambda: None):
        """`meanwhile` runs once the first token has come."""
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        answer = self.post("generate", input_ids=tokens, sampling_params=sampling, return_logprob=True, stream=True)
        events = (line.removeprefix(b"data:") for line in answer.iter_lines() if line.startswith(b"data: {"))
        first = next(events)
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(list, events)
            meanwhile()
        found = json.loads([first, *rest.result()][-1])["meta_info"]
        self.settle()
        pairs = [pair[:2] for pair in found["output_token_logprobs"]]
        return {"pairs": pairs, "cached": found["cached_tokens"], "ended": found["finish_reason"]["type"]}

    def cut_off(self, tokens):
        """Pause, as verl does before a sync, in the middle of a long response."""
        return self.generate(tokens, 400, lambda: self.post("pause_generation", mode="abort"))

    def sleep_while_generating(self):
        return self.generate([1, 2, 3], 200, lambda: self.sync(sleep=True))["ended"]

    def post(self, endpoint, **body):
        url = f"http://{HOST}:{self.server.port}/{endpoint}"
        answer = requests.post(url, json=body, timeout=300, stream="stream" in body)
        answer.raise_for_status()
        return answer

    def go_on(self):
        self.post("continue_generation")

    def against_one_call(self):
        """Load the same weights in one call. Returns the tensors that this changed."""
        before = self.server.probe("checksum").digests
        self.use("stock", 1024)
        self.sync(sleep=False)
        return differing(before, self.server.probe("checksum").digests)
