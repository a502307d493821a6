"""What one GPU would hide: other devices than the first, other hosts, and the memory of connections."""

import asyncio
import ctypes
import random
import sys
import threading
import time
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness.budgets import FILLS_ANY_CARD, jobs, tuner
from harness.jobs import MEGATRON, OFFLOADED, OURS, verl_job
from hypothesis import given
from hypothesis import strategies as st

from verl_sglang_fast.cli.doctor import checks, links
from verl_sglang_fast.cli.doctor.exchange_rank import even_traffic
from verl_sglang_fast.errors import ConfigError, SyncError
from verl_sglang_fast.glue.verl.autotune.launch import decide_launch
from verl_sglang_fast.glue.verl.autotune.peers import peers_of
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl09.preflight.checks import check_config
from verl_sglang_fast.glue.verl09.trainer.offload_mode import expected_offloadable
from verl_sglang_fast.kernels.pointers import bytes_at
from verl_sglang_fast.layout.shard_index import ShardIndex
from verl_sglang_fast.memory.budget import decide
from verl_sglang_fast.memory.host import host_parts
from verl_sglang_fast.memory.job import GIB, MIB, OffloadPlan, Peers
from verl_sglang_fast.memory.phases import usual_channels
from verl_sglang_fast.offload import pinned
from verl_sglang_fast.transport import device, ipc, nccl
from verl_sglang_fast.transport.deadline import finish_by

THIRD = torch.device("cuda:3")


@pytest.fixture
def current(monkeypatch):
    """CUDA's current device, for a machine that has none. Each thread starts on the first."""
    local = threading.local()

    class Guard:
        def __init__(self, gpu):
            self.gpu = gpu

        def __enter__(self):
            self.before, local.gpu = getattr(local, "gpu", 0), self.gpu.index

        def __exit__(self, *error):
            local.gpu = self.before

    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(local, "gpu", gpu.index))
    monkeypatch.setattr(torch.cuda, "device", Guard)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    return lambda: getattr(local, "gpu", 0)


def test_work_with_a_deadline_runs_on_the_ranks_own_gpu(current):
    assert finish_by(time.monotonic() + 10, current, THIRD) == 3
    with pytest.raises(TimeoutError):
        finish_by(time.monotonic() + 0.01, lambda: time.sleep(1), THIRD)


def test_memory_is_pinned_and_unpinned_on_the_ranks_own_gpu(current, monkeypatch):
    seen = []

    def note(*arguments):
        seen.append(current())
        return 0

    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=note, cudaHostUnregister=note))
    pinned.PinnedMemory(4096, THIRD).tensor(torch.uint8)
    pinned._pinner.submit(int).result()  # its thread has let go of the pages
    assert seen == [3, 3]


def test_the_drivers_calls_go_to_the_memorys_own_gpu(current, monkeypatch):
    driver = SimpleNamespace(cuMemGetAddressRange=lambda address: (0, current(), 1), cuIpcGetMemHandle=lambda _: (1, 0))
    monkeypatch.setattr(ipc, "cuda_driver", lambda: driver)
    assert ipc._CudaMemory(THIRD).find(0).address == 3


def test_a_copy_from_another_gpu_is_never_taken_for_a_view(monkeypatch):
    monkeypatch.setattr(torch, "as_tensor", lambda *args, **kwargs: torch.zeros(8))
    with pytest.raises(SyncError, match="while another GPU was current"):
        bytes_at(4096, 8, THIRD)


@pytest.mark.parametrize(("visible", "own"), [("4,5, 6,7", "7"), (None, "3")])
def test_a_worker_that_sees_many_gpus_names_its_own(monkeypatch, visible, own):
    from verl_sglang_fast.glue.verl09.rollout import workers

    monkeypatch.setattr(workers.os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(workers, "get_device_id", lambda: "cuda:3")
    monkeypatch.setattr(workers, "get_torch_device", lambda: SimpleNamespace(device_count=lambda: 8))
    assert workers.own_gpu(None) == own and own in workers.os.environ["CUDA_VISIBLE_DEVICES"]


def test_an_engine_gets_its_workers_gpus_in_order(monkeypatch):
    from verl_sglang_fast.glue.verl09.rollout import workers

    monkeypatch.setattr(workers, "run_in_worker", lambda worker, function: asyncio.sleep(0, worker))
    assert asyncio.run(workers.gpus_of(["10", "9"])) == "9,10"


@pytest.mark.parametrize(("state", "cluster", "in_rack"), [(3, 7, True), (3, 0, False), (0, 7, False)])
def test_a_racks_nvlink_makes_other_hosts_local(monkeypatch, state, cluster, in_rack):
    import pynvml

    def fill(handle, pointer):
        pointer._obj.state, pointer._obj.clusterUuid[5], pointer._obj.cliqueId = state, cluster, 2

    monkeypatch.setattr(device, "device_id", str)
    assert device.nvlink_domain(THIRD) == device.host_id()  # with no such GPU
    with mock.patch.multiple(pynvml, nvmlInit=int, nvmlDeviceGetHandleByUUID=str, nvmlDeviceGetGpuFabricInfo=fill):
        assert (device.nvlink_domain(THIRD) != device.host_id()) == in_rack
        monkeypatch.setenv("NCCL_MNNVL_ENABLE", "0")
        assert device.nvlink_domain(THIRD) == device.host_id()


def test_nccls_library_has_all_that_we_call_and_its_errors_get_words():
    library = nccl._library()
    assert all(hasattr(library, f"nccl{name}") for name in ("CommAbort", "CommGetAsyncError", "GroupEnd"))
    with pytest.raises(SyncError, match="NCCL failed: invalid argument"):
        nccl._check(library.ncclCommGetAsyncError(None, ctypes.byref(ctypes.c_int())))


def test_the_channels_follow_the_room_that_the_kv_cache_leaves():
    roomy, full = tuner(*OFFLOADED, free=(79,) * 8), tuner(*OFFLOADED, *FILLS_ANY_CARD, free=(79,) * 8)
    for each, channels in ((roomy, 32), (full, 8)):
        each = replace(each, spec=each.spec.origin.changed({f"{MEGATRON}.expert_model_parallel_size": 8}))
        budget = each.budget()
        assert (budget.job.peers, budget.channels) == (Peers(7, 0), channels)
        for usage in budget.tightest.phases.values():
            assert next(part.nbytes for part in usage.parts if part.name == "exchange") > channels * 7 * 12 * MIB
        launch = decide_launch(each.spec, each.snapshots, each.fields, each.measure).launch(1)
        assert launch.exchange_room == channels * 7 * 12 * MIB
        assert f"~7 local peers on {channels} channels" in launch.settings["exchange"]
    assert tuner(f"{OURS}.path=stream").budget().job.peers == Peers()


@given(jobs, st.integers(1, 71))
def test_more_channels_never_make_a_job_short(job, local):
    budget = decide(replace(job, peers=Peers(local, 0)))
    if budget.channels > usual_channels(budget.job):
        assert all(usage.spare >= 0 for decision in budget.decisions for usage in decision.phases.values())


def test_the_host_counts_each_remote_peer():
    job = tuner(free=(79,) * 8).budget().job
    parts = host_parts(replace(job, peers=Peers(7, 4088)), list(job.gpus), 0, OffloadPlan())
    assert next(part.nbytes for part in parts if part.name == "exchange") > 56 * GIB


@pytest.mark.parametrize("seed", range(60))
def test_no_rank_has_more_peers_than_the_budget_expects(seed):
    """Against the planner's own choice of trainer ranks, where every receiver wants a part of every shard."""
    draw = random.Random(seed)
    tp, pp, ep, etp = (draw.choice(sizes) for sizes in ([1, 2, 4, 8], [1, 1, 2, 4], [1, 2, 8, 16], [1, 2]))
    ranks, domain = pp * max(8, tp, ep * etp) * draw.choice([1, 2, 3]), 8
    stage = ranks // pp
    sets = [range(s * stage + n, (s + 1) * stage, k) for s in range(pp) for k in (1, tp, ep * etp) for n in range(k)]
    hosts = [str(rank // domain) for rank in range(ranks)]
    index, peers = ShardIndex({}, [list(each) for each in sets], hosts), defaultdict(set)
    for receiver in range(ranks):
        for sender in {index._choose(receiver, [number])[0] for number in range(len(sets))} - {receiver}:
            peers[hosts[sender] == hosts[receiver], "from", receiver].add(sender)
            peers[hosts[sender] == hosts[receiver], "to", sender].add(receiver)
    actor = replace(parse_job(verl_job()).trainer.actor, tp=tp, pp=pp, ep=ep, etp=etp)
    expected = peers_of(actor, ranks, domain)
    for (local, _, _), found in peers.items():
        assert len(found) <= (expected.local if local else expected.remote)
    assert bool(expected.remote) == any(not local for local, _, _ in peers)


@given(st.lists(st.sampled_from("abcdefgh"), min_size=2, max_size=150))
def test_doctors_ranks_agree_on_who_sends_to_whom(domains):
    traffic = [even_traffic(rank, domains) for rank in range(len(domains))]
    sent = {(rank, other) for rank, each in enumerate(traffic) for other in each.sent}
    assert sent == {(other, rank) for rank, each in enumerate(traffic) for other in each.received}


@pytest.mark.parametrize(("resolves_to", "hides"), [("127.0.1.1", True), ("10.0.0.5", False)])
def test_doctor_knows_a_host_name_that_gloo_cannot_use(monkeypatch, resolves_to, hides):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(links.socket, "getaddrinfo", lambda *args: [(0, 0, 0, "", (resolves_to, 0))])
    assert links.hides_from_gloo("10.0.0.5") == hides and not links.hides_from_gloo("127.0.0.1")


def test_rocm_is_refused_before_ray_starts(tmp_path, monkeypatch):
    check_config(verl_job())
    (tmp_path / "version.py").write_text("__version__ = '2.11.0+gitabc'\nhip = '7.0'\n")
    monkeypatch.setattr(sys.modules["torch"].__spec__, "submodule_search_locations", [str(tmp_path)])
    with pytest.raises(ConfigError, match=r"built for ROCm\. Set actor_rollout_ref.rollout.name=sglang"):
        check_config(verl_job())
    assert [(found.check, found.status) for found in checks.gpus()] == [("GPU", "failed")]


def test_plan_leaves_buffers_that_nccl_has_registered_to_verl():
    registered = parse_job(verl_job(f"{OURS}.offload=auto", f"+{MEGATRON}.override_ddp_config.nccl_ub=True"))
    assert expected_offloadable(parse_job(verl_job())) and not expected_offloadable(registered)
