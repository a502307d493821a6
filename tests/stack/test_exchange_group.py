"""The exchange's communicator is bounded, and has its memory before the budget reads the GPU."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
from harness.jobs import OURS, verl_job
from harness.processes import Remote, call_all

from verl_sglang_fast.integrations.verl.config import parse_job

pytestmark = pytest.mark.stack


@pytest.mark.gpu
def test_an_exchange_of_any_size_needs_no_more_than_opening_took(tmp_path):
    with ExitStack() as stack:
        ranks = []
        for rank in range(4):
            env = {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
            ranks.append(Remote("cuda", "harness.exchange_rank.ExchangeRank", rank, 4, tmp_path, env=env))
            stack.callback(ranks[-1].stop)
        for remote in ranks:
            remote.result()
        call_all(ranks, "open")
        opened = call_all(ranks, "allocated")
        assert call_all(ranks, "exchange", 32 << 20) == [True] * 4
        print(f"\nNCCL allocated {opened} bytes")
        assert call_all(ranks, "allocated") == opened and min(opened) > 0
        assert call_all(ranks, "channels") == [["8"]] * 4


@pytest.mark.parametrize(("workers", "overrides", "free"), [(2, [], 70), (1, [], 80), (2, [f"{OURS}.path=stream"], 80)])
def test_a_launch_reads_the_gpu_after_the_exchange_has_taken_its_memory(monkeypatch, workers, overrides, free):
    from verl_sglang_fast.integrations.verl.v09 import tuning

    card = {"free": 80}
    gpu = SimpleNamespace(empty_cache=lambda: None, mem_get_info=lambda: (card["free"], 80))
    monkeypatch.setattr(tuning, "exchange_group", lambda device: card.update(free=70))
    monkeypatch.setattr(tuning, "get_torch_device", lambda: gpu)
    monkeypatch.setattr(tuning, "get_device_id", lambda: "cpu")
    monkeypatch.setattr(tuning, "ray", ray := mock.MagicMock())
    monkeypatch.setattr(tuning, "NodeAffinitySchedulingStrategy", mock.Mock())
    monkeypatch.setenv(tuning.get_visible_devices_keyword(), "0")

    async def call(function, *args):
        return function(SimpleNamespace(), *args)

    worker = SimpleNamespace(__ray_call__=SimpleNamespace(remote=call))
    asyncio.run(tuning.tune(parse_job(verl_job(*overrides)), [worker] * workers))
    _, snapshots = ray.remote()().options().remote.call_args.args
    assert [snapshot.free for snapshot in snapshots] == [free] * workers
