"""A real SGLang server, and verl's adapter and ours in front of it."""

import asyncio
import time

from verl.workers.config import CheckpointEngineConfig

from harness.bare_server import BareServer
from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.cli.bench.contenders import ServerAdapter, connect, verl_adapter
from verl_sglang_fast.integrations.verl.v09.adapter import FastServerAdapter
from verl_sglang_fast.kernels.checksum import differing
from verl_sglang_fast.sender.trainer import Trainer


class RealServer(BareServer):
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

    def against_one_call(self):
        """Load the same weights in one call. Returns the tensors that this changed."""
        before = self.server.probe("checksum").digests
        self.use("stock", 1024)
        self.sync(sleep=False)
        return differing(before, self.server.probe("checksum").digests)
