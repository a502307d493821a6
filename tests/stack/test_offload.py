"""Under each mode of `offload`, verl's real Megatron trainers compute the same bits as under verl's own moves."""

from itertools import product

import pytest
import torch
from harness.cluster import Serve, Train, cluster
from harness.processes import call_all, ranks_on

from verl_sglang_fast.memory.job import GRADIENTS, KEEPING_ORDER, OPTIMIZER, PARAMETERS, OffloadPlan

pytestmark = pytest.mark.stack

ROLES = ("ref", "critic", "actor")
OVERLAPPED = OffloadPlan(prefetch=True, late=frozenset({"actor", "critic"}))
MODES = {
    "stock": ("stock", OffloadPlan()),
    "flags": ("flags", OffloadPlan()),
    "flags, overlapped": ("flags", OVERLAPPED),
    "auto, all kept": ("auto", OffloadPlan(frozenset(KEEPING_ORDER))),
    "auto, some kept": ("auto", OffloadPlan(frozenset(KEEPING_ORDER[1:3]), True, frozenset({"critic"}))),
}
GATHER = {"override_ddp_config": {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 50_000}}
ON_THE_CPU = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1, "pin_cpu_grads": False}
STEPS = [(1, False, False), (2,), (3, 1), (4, 2), (5,)]
"""The critic's warm-up, a plain step, an error before and after an optimizer step, and a plain step."""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, checkpoints, tmp_path_factory):
    with ranks_on(request.param, checkpoints("qwen3")[0], tmp_path_factory.mktemp("ranks") / "store") as found:
        yield found


def history(ranks, mode, settings, roles=ROLES, steps=STEPS):
    return [call_all(ranks, "start", *MODES[mode], roles, settings), *(call_all(ranks, "step", *s) for s in steps)]


@pytest.mark.parametrize(
    "settings", [{}, {"frozen": "linear_fc1"}, {"engine": GATHER}], ids=["plain", "frozen", "overlapped gather"]
)
def test_training_does_not_change_by_one_bit(ranks, settings):
    stock = history(ranks, "stock", settings)
    assert len({step[0][-3] for step in stock}) == 4  # the export changes with each optimizer step of the actor
    for mode in list(MODES)[1:]:
        assert history(ranks, mode, settings) == stock, mode
        for facts in call_all(ranks, "facts"):
            assert facts.on_device == MODES[mode][1].kept and not facts.warnings
            assert bool(facts.frozen) == ("frozen" in settings)


def test_validation_between_steps_changes_no_bit(ranks):
    found = {}
    for mode in MODES:
        (started,) = history(ranks, mode, {}, steps=[])
        assert call_all(ranks, "validate") == started, mode
        first = call_all(ranks, "step", 1)
        assert call_all(ranks, "validate") == [seen[-3:] for seen in first], mode
        assert all(facts.on_device == MODES[mode][1].kept for facts in call_all(ranks, "facts")), mode
        found[mode] = first, call_all(ranks, "step", 2)
    assert found == dict.fromkeys(MODES, found["stock"])


def test_each_buffer_is_pinned_once_at_its_size_and_before_the_first_step(ranks):
    call_all(ranks, "start", *MODES["flags, overlapped"], ROLES, {})
    before = ranks[0].call("facts").pinned
    for number in (1, 2):
        call_all(ranks, "step", number)
    facts = ranks[0].call("facts")
    assert facts.pinned == before and facts.offloaded <= sum(facts.pinned) < 1.05 * facts.offloaded
    assert facts.beside_the_sync == {("actor", OPTIMIZER)}


def test_nothing_is_pinned_if_verls_flags_offload_nothing(ranks):
    resident = dict.fromkeys(("param_offload", "optimizer_offload"), False)
    call_all(ranks, "start", "flags", OffloadPlan(), ROLES, {"engine": resident})
    call_all(ranks, "step", 1)
    assert ranks[0].call("facts").pinned == []


def test_a_checkpoint_of_any_mode_resumes_in_any_other(ranks, tmp_path):
    modes, roles, resumed = ["stock", "flags, overlapped", "auto, all kept"], ["actor"], []
    saved = [history(ranks, mode, {}, roles, [(1, False, True, tmp_path / mode)])[1] for mode in modes]
    resumed.append([call_all(ranks, "step", step) for step in (2, 3)])
    for saver, mode in product(modes, modes):
        call_all(ranks, "start", *MODES[mode], roles, {})
        call_all(ranks, "checkpoint", "load", tmp_path / saver)
        assert call_all(ranks, "sync") == [seen[-2:] for seen in saved[0]], (saver, mode)
        resumed.append([call_all(ranks, "step", step) for step in (2, 3)])
    assert resumed == resumed[:1] * 10


@pytest.mark.parametrize("async_save", [False, True])
def test_an_asynchronous_save_is_never_given_our_host_copy(ranks, async_save):
    *_, stepped = history(ranks, "flags, overlapped", {"checkpoint": {"async_save": async_save}}, ["actor"], [(1,)])
    assert [("actor", OPTIMIZER) in seen for seen in call_all(ranks, "on_device_in_a_save")] == [async_save] * 2
    assert call_all(ranks, "sync") == [seen[-2:] for seen in stepped]
    assert not ranks[0].call("facts").on_device


def test_auto_offloads_more_on_all_ranks_if_one_comes_too_close(ranks):
    stock = history(ranks, "stock", {}, steps=[(1,), (2,)])
    assert history(ranks, "auto, all kept", {}, steps=[(1,)]) == stock[:2]
    for rank, needs in zip(ranks, (0, 2**50), strict=True):
        rank.start("sync", needs)
    assert [rank.result() for rank in ranks] == [seen[-3:] for seen in stock[1]]
    first, second = call_all(ranks, "facts")
    assert first.on_device == second.on_device == set()
    assert "now also offloads actor (parameters, optimizer state, gradients)" in first.warnings[0]
    assert "rank 1 would have" in first.warnings[0] and not second.warnings
    assert call_all(ranks, "step", 2) == stock[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_direct_is_proved_again_when_kept_parameters_have_to_leave(checkpoints, device):
    with cluster(checkpoints("qwen3"), 2, Train(offload_mode="auto"), Serve(tp=2), device) as ranks:
        call_all(ranks.trainers, "keep_parameters", True)
        ranks.connect(path="direct")
        assert [report.proved for report in ranks.sync_a_b_a()] == [True, False, False]
        call_all(ranks.trainers, "keep_parameters", False)
        assert [report.proved for report in ranks.sync_a_b_a()] == [True, False, False]
        assert all(watched["stayed freed"] for watched in call_all(ranks.trainers, "watched_sync"))


@pytest.mark.parametrize(
    ("settings", "ours", "said"),
    [
        ({"optimizer": {"override_optimizer_config": ON_THE_CPU}}, {PARAMETERS, GRADIENTS}, "it runs on the CPU"),
        ({"engine": {"use_distributed_optimizer": False}}, set(), "it has no distributed optimizer"),
        ({"engine": {"override_ddp_config": {"nccl_ub": True}}}, set(), "its buffers are registered with NCCL"),
    ],
)
def test_what_we_cannot_move_is_left_to_verl_with_a_reason(ranks, settings, ours, said):
    resident = {
        **settings,
        "engine": {**settings.get("engine", {}), "param_offload": False, "optimizer_offload": False},
    }
    steps = [] if ours else [(1,), (2,)]  # Megatron's CPU optimizer cannot step without a GPU
    stock = history(ranks, "stock", resident, ["actor"], steps)
    if ours:  # `auto` would give it our step
        resident = settings
    assert history(ranks, "flags" if ours else "auto, some kept", resident, ["actor"], steps) == stock
    facts = ranks[0].call("facts")
    assert facts.offloadable == {("actor", kind) for kind in ours}
    (warning,) = facts.warnings
    assert warning.endswith(f"itself, as its offload flags say, because {said}")


@pytest.mark.parametrize("mode", ["stock", "flags", "auto, all kept"])
@pytest.mark.parametrize("contents", [["model", "extra"], ["optimizer"]], ids=["model", "optimizer"])
def test_a_resume_of_some_contents_goes_on_from_the_saved_weights(ranks, tmp_path, mode, contents):
    job = *MODES[mode], ["actor"], {}
    untrained = call_all(ranks, "start", *job)[0][0]
    saved = call_all(ranks, "step", 1, False, True, tmp_path)[0][-2]
    call_all(ranks, "start", *job)
    assert call_all(ranks, "resume_without_learning", tmp_path, contents)[0] == saved != untrained
    assert "optimizer" in contents or call_all(ranks, "step", 2)[0][-2] == saved


@pytest.mark.parametrize("mode", ["flags", "flags, overlapped"])
def test_a_write_that_nothing_announces_is_kept_as_under_verls_own_moves(ranks, mode):
    found = []
    for each in ("stock", mode):
        untouched = call_all(ranks, "start", *MODES[each], ["ref", "actor"], {"frozen": "linear_fc1"})
        found.append(call_all(ranks, "write_in_every_mode"))
    assert found[0] == found[1] and found[0][0][-1] != untouched[0]


@pytest.mark.long
def test_transformer_engines_precision_aware_optimizer(checkpoints, tmp_path):
    settings = {"optimizer": {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16"}}
    with ranks_on("cpu", checkpoints("qwen3")[0], tmp_path / "store", kind="real_te.OffloadRank") as ranks:
        found = []
        for mode in ("stock", "auto, some kept", "flags, overlapped"):
            found.append(history(ranks, mode, settings, ["actor"], [(1, False, True, tmp_path / mode), *STEPS[1:]]))
            call_all(ranks, "checkpoint", "load", tmp_path / "stock")
            found[-1].append(call_all(ranks, "step", 2))
        assert found == found[:1] * 3 and found[0][-1] == found[0][2] != found[0][-2]
        assert ranks[0].call("state_dtypes") == {torch.bfloat16, torch.float32, torch.int16}
        facts = ranks[0].call("facts")
        assert not facts.on_device and sum(facts.pinned) < 1.05 * facts.offloaded
