"""The workers of a job whose engines have GPUs of their own. Each holds a real checkpoint engine, and no Ray."""

import asyncio
import gc
import os
import pickle
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngineRegistry

from harness import stepping_ranks, trainer_rank
from harness.faults import signal_at_second_call
from harness.network import cable_counters
from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.glue.verl09.rollout.checkpoint_engine import Replica
from verl_sglang_fast.glue.verl09.rollout.fp8 import VerlsQuantizer
from verl_sglang_fast.glue.verl09.trainer.engine import trainer_of
from verl_sglang_fast.memory.job import PARAMETERS
from verl_sglang_fast.sender.deltas.last_sent import LastSent
from verl_sglang_fast.transport import exchange_group
from verl_sglang_fast.transport.exchange_group import ExchangeGroup


class Worker:
    def make_engine(self, backend, is_master):
        if "TEST_NETWORK" in os.environ:  # which leads nowhere, so a real store may listen on it
            sys.modules["torch.distributed.rendezvous"].TCPStore = dist.TCPStore
            address = os.environ["TEST_ADDRESS"]
            mock.patch("ray.util.get_node_ip_address", lambda: address).start()
        if backend == "nccl":
            import harness.cpu_nccl  # noqa: F401

            CheckpointEngineRegistry.get(backend).get_node_id = staticmethod(lambda: address)
        self.checkpoint_engine = CheckpointEngineRegistry.new(backend, bucket_size=8 << 20, is_master=is_master)

    def prepare(self):
        """These three pass pickles, so that the test's own process need not import verl's engine."""
        return pickle.dumps(self.checkpoint_engine.prepare())

    def topology(self, trainer_ranks, metadata):
        sides = self.checkpoint_engine.build_topology(
            trainer_ranks, len(metadata) - trainer_ranks, list(map(pickle.loads, metadata))
        )
        return [
            pickle.dumps(dict(zip(side, each, strict=True)))
            for side in sides
            for each in zip(*side.values(), strict=True)
        ]

    def join(self, arguments):
        self.checkpoint_engine.init_process_group(**pickle.loads(arguments))

    def execute(self, method, *args):
        return getattr(self.checkpoint_engine, method)(*args)

    def stage(self):
        return self.execute("stage", None).name

    def copies_on_the_host(self):
        return sum(type(each) is LastSent for each in gc.get_objects())

    def report(self):
        return self.checkpoint_engine.report

    def count_links_as_slow(self):
        mock.patch.multiple(exchange_group, _SLOW_GB_PER_S={"cpu": 1e9, "cuda": 1e9}, _MOST_SLOWER=1e9).start()

    def sends_through_hosts(self):
        return bool(self.checkpoint_engine._joined.sender._peers.host_speeds)

    def forget_the_interface(self):
        """Gloo then takes what the host's name resolves to, which here is at best loopback."""
        del os.environ["GLOO_SOCKET_IFNAME"]

    def metered(self, method):
        """Seconds, and the bytes that this host received and sent."""
        before, started = cable_counters(), time.perf_counter()
        getattr(self, method)()
        seconds = time.perf_counter() - started
        time.sleep(0.2)  # for the last packets
        return seconds, *(late - early for early, late in zip(before, cable_counters(), strict=True))

    def signal_self_mid_sync(self, number):
        signal_at_second_call(ExchangeGroup, "carrying", number)

    def control_messages_in_a_sync(self):
        """All that this rank asks of the two groups that do not carry weights."""
        group = self.checkpoint_engine._joined.group
        spies = {name: mock.Mock(wraps=getattr(group, name)) for name in ("_control", "_errors")}
        with mock.patch.multiple(group, **spies):
            self.sync()
        return [call[0] for spy in spies.values() for call in spy.method_calls]


class _Sending(Worker):
    def attach(self):
        trainer = trainer_of(self.engine) if self.traced else NotDirect("the test says so")
        self.checkpoint_engine.send_from(lambda: trainer, self.quantizer)

    def sync(self):
        """As `ActorRolloutRefWorker.update_weights` does it."""
        asyncio.run(self.checkpoint_engine.send_weights(self.engine.get_per_tensor_param()[0]))


class MegatronRank(_Sending, stepping_ranks.MegatronRank):
    def attach(self):
        super().attach()
        if self.engine.store:
            self.engine.store.waits_for_syncs = True
            self.checkpoint_engine.after_sync = self.engine.store.after_sync

    def is_on_the_device(self):
        return bool(self.engine.store.device_bytes(PARAMETERS))


class FsdpRank(_Sending, stepping_ranks.FsdpRank):
    pass


class RolloutRank(Worker):
    def __init__(self, folder, quantizes, doors):
        self.doors = trainer_rank.Doors(doors)
        self.quantizer = VerlsQuantizer(torch.bfloat16, folder) if quantizes else None

    def attach(self, engine_size, options):
        self.checkpoint_engine.receive_into(self.doors, Replica(engine_size, options), self.quantizer)

    def sync(self):
        return self.checkpoint_engine.sync(())

    def forwards(self):
        return bool(self.checkpoint_engine._sender._direct.schedule.forwards_to)

    def receive_from_verl(self):
        """The transfer alone. A job would go on to load each tensor."""

        async def drain():
            async for _ in self.checkpoint_engine.receive_weights():
                pass

        asyncio.run(drain())
