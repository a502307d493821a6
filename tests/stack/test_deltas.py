"""Syncs by delta under the oracle, after real optimizer steps."""

import signal
from dataclasses import replace

import pytest
from harness import feature_models
from harness.cluster import Serve, Train
from harness.families import FAMILIES, make_family
from harness.network import hosts
from harness.processes import RemoteError, call_all
from harness.standalone import standalone

pytestmark = pytest.mark.stack

FP8 = Serve(kind="fp8_ranks.Fp8Engine", extra=feature_models.FP8_ENGINE)
long = pytest.mark.long


def megatron(**settings):
    return Train(rate=3e-6, **settings)


LAYOUTS = {
    "two offloaded to two tp2": (("deepseek-v3", {}), 2, megatron(ep=2, offload=True), 2, Serve(tp=2), []),
    "fp8, two to one": (feature_models.ODD_EXPERTS, 2, megatron(tp=2, etp=2, quantizes=True), 1, FP8, []),
    "four to one tp2": (("moonlight", {}), 4, megatron(tp=2, pp=2, ep=2), 1, Serve(tp=2), long),
    "fp8, offloaded to two tp2": (
        feature_models.ODD_EXPERTS,
        *(2, megatron(ep=2, offload=True, quantizes=True), 2, replace(FP8, tp=2, ep=2), long),
    ),
    "fsdp2 left unsharded, three to two, tied": (
        ("qwen3", {"vocab_size": 501, "tie_word_embeddings": True}),
        *(3, Train(kind="trainer_rank.Fsdp", rate=3e-6, extra={"reshard_after_forward": False}), 2, Serve(), long),
    ),
}


def step_and_update(job, folder, **how):
    call_all(job.trainers, "step", 1)
    report = job.update(**how)
    assert job.wrong(folder) == []
    return report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("syncs", [3, pytest.param(50, marks=long)])
@pytest.mark.parametrize("layout", [pytest.param(name, marks=case[-1]) for name, case in LAYOUTS.items()])
def test_after_each_delta_an_engine_is_as_after_a_fresh_load(checkpoints, tmp_path, layout, syncs, device):
    (architecture, changes), *sides, _ = LAYOUTS[layout]
    with standalone(checkpoints(architecture, **changes), *sides, device) as job:
        through_hosts = "offloaded" in layout
        if through_hosts:
            call_all(job.trainers + job.all_workers, "count_links_as_slow")
        job.connect(path="direct", bucket_mb=1 / 4)
        whole = job.update()
        assert whole.proved and whole.changed is None
        assert job.trainers[0].call("sends_through_hosts") or not through_hosts
        reports = [step_and_update(job, tmp_path) for _ in range(syncs)]
        print([(round(report.changed, 4), round(report.nbytes / whole.nbytes, 4)) for report in reports])
        assert all(0 < report.changed < 0.2 and report.nbytes < 0.4 * whole.nbytes for report in reports)
        assert job.trainers[0].call("warnings") == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloaded_parameters_stay_on_the_device_for_the_sync_that_follows(checkpoints, tmp_path, device):
    with standalone(checkpoints("qwen3"), 1, megatron(offload=True), 1, Serve(), device) as job:
        (trainer,) = job.trainers
        job.connect(path="direct", bucket_mb=1 / 4)
        job.update()

        def stays_after(trainings, new_group=False):
            stays = []
            for _ in range(trainings):
                trainer.call("step", 1)
                stays.append(trainer.call("is_on_the_device"))
            if new_group:  # it then traces and proves on the device, and may later read from the host
                job.join()
            changed = job.update().changed
            assert changed is None if new_group else 0 < changed < 0.3
            assert not trainer.call("is_on_the_device") and job.wrong(tmp_path) == []
            return stays

        assert stays_after(1) == [False]
        assert stays_after(1) == [True]
        assert stays_after(1, new_group=True) == [True]
        assert stays_after(2) == [True, False]
        assert stays_after(2) == [False, True]
        assert trainer.call("warnings") == []


@long
@pytest.mark.parametrize("case", ["gemma2", "nemotron_h", "qwen3_next", "a draft"])
def test_tensors_that_the_engine_computes_on_or_shares(tmp_path, case):
    from verl.workers.config import MtpConfig

    if case in FAMILIES:
        folder, train, serve = make_family(tmp_path / "model", case, 0), megatron(tp=2, etp=2), Serve(tp=2)
    else:
        train = megatron(ep=2, model={"mtp": MtpConfig(enable=True, enable_train=True, enable_rollout=True)})
        folder, serve = feature_models.with_mtp(tmp_path / "model", 0), Serve(2, kind="feature_ranks.DraftingEngine")
    with standalone([folder], 2, replace(train, rate=1e-2), 2, serve) as job:  # at a lower rate no norm would change
        job.connect(path="direct", bucket_mb=4)
        job.update()
        assert all(step_and_update(job, tmp_path / "stepped").changed for _ in range(3))
        assert job.update().changed == 0 and job.wrong(tmp_path / "stepped") == []
        assert job.trainers[0].call("warnings") == []


def test_what_a_delta_cannot_do_is_done_by_a_whole_sync(checkpoints, tmp_path):
    """In one job, since it takes long to start."""
    head = "lm_head.weight"
    with standalone(checkpoints("moonlight"), 1, megatron(), 2, Serve(tp=2)) as job:

        def are_deltas(count, **how):
            return [step_and_update(job, tmp_path, **how).changed is not None for _ in range(count)]

        job.connect(path="direct", bucket_mb=1 / 4, staging_mb=1 / 8)
        job.join(0)
        assert are_deltas(2) == [False, True]
        job.join()  # a new replica
        assert call_all(job.trainers, "copies_on_the_host") == [1]
        assert are_deltas(2) == [False, True]

        job.engines[3].call("flip_a_bit", head)
        assert job.update().changed is None and job.wrong(tmp_path) == []
        (warning,) = job.trainers[0].call("warnings")
        assert "rollout rank 3 lacks the trainer's values" in warning and head in warning
        assert are_deltas(2) == [False, True]

        call_all(job.trainers, "train", job.folders[1])  # every weight changes, and that does not fit
        assert job.update(beside_requests=True).changed is None and job.wrong(tmp_path) == []
        assert are_deltas(1, beside_requests=True) == [False]

        job.connect(path="direct", bucket_mb=1 / 4, verify_every=2)
        reports = [job.update() for _ in range(4)]
        assert [(each.proved, each.changed) for each in reports] == [(True, None), (False, 0), (True, None), (False, 0)]


def test_an_engine_takes_a_delta_on_all_its_ranks_or_on_none(checkpoints, tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    with standalone(checkpoints("qwen3"), 2, megatron(tp=2, etp=2), 1, Serve(tp=2)) as job:
        job.connect(path="direct", timeout_s=10)
        step_and_update(job, before)
        job.engines[1].call("rebind", "model.norm.weight")
        call_all(job.trainers, "step", 1)
        assert job.everywhere("stage") == "DELTA"
        assert call_all(job.workers, "execute", "commit", False) == [False, False]
        assert call_all(job.engines, "wrong", before) == [[], []]
        assert not job.everywhere("execute", "confirm")
        assert job.update().proved and job.wrong(after) == []

        # A rank that dies while staging
        call_all(job.trainers, "step", 1)
        job.trainers[1].call("signal_self_mid_sync", signal.SIGKILL)
        for remote in job.trainers + job.workers:
            remote.start("stage")
        for remote in (job.trainers[0], *job.workers):
            with pytest.raises(RemoteError, match="SyncError: trainer rank 1: it is dead"):
                remote.result()
        assert call_all(job.workers, "execute", "commit", False) == [False, False]
        assert call_all(job.engines, "wrong", after) == [[], []]
        assert not any(call_all(job.engines, "refuses_to_run"))


@long
def test_with_forwarding_the_bytes_that_are_reported_are_those_on_the_wire(checkpoints, tmp_path):
    folders = checkpoints("moonlight", hidden_size=512, moe_intermediate_size=512, vocab_size=4096)
    with hosts(4) as network, standalone(folders, 1, megatron(), 3, Serve(), hosts=network) as job:
        job.connect(path="direct", bucket_mb=8)
        whole = job.update()
        assert any(call_all(job.workers, "forwards"))
        call_all(job.trainers, "step", 1)
        _, received, _ = zip(*call_all(job.trainers + job.workers, "metered", "stage"), strict=True)
        call_all(job.workers, "execute", "commit", False)
        assert job.everywhere("execute", "confirm") and job.wrong(tmp_path) == []
        report = job.everywhere("report")
        print(report.changed, report.nbytes / whole.nbytes, sum(received[1:]) / report.nbytes)
        assert report.nbytes <= sum(received[1:]) <= 1.1 * report.nbytes
        assert report.nbytes / whole.nbytes <= 1.5 * report.changed + 0.005
