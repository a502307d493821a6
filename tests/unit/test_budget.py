"""The memory budget, on verl's real config and made-up GPUs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from harness.budgets import FIELDS, FILLS_ANY_CARD, TOKEN, jobs, tuner
from harness.jobs import ACTOR, MEGATRON, OFFLOADED, OURS, ROLLOUT
from hypothesis import given
from hypothesis import strategies as st

from verl_sglang_fast.errors import ConfigError, SyncError
from verl_sglang_fast.glue.verl.autotune.launch import decide_launch
from verl_sglang_fast.glue.verl.path import standalone_job
from verl_sglang_fast.memory import report
from verl_sglang_fast.memory.budget import decide
from verl_sglang_fast.memory.host import measure_host
from verl_sglang_fast.memory.job import GIB, MIB, Deltas, Host
from verl_sglang_fast.memory.remedies import smallest_change
from verl_sglang_fast.sender.waking import check_room
from verl_sglang_fast.transport.rank_group import RankGroup


@pytest.mark.parametrize("value", ["auto", "null", "0.5"])
def test_auto_takes_all_that_generation_leaves(value):
    decision = tuner(f"{ROLLOUT}.gpu_memory_utilization={value}", *FILLS_ANY_CARD, *OFFLOADED).budget().tightest
    assert decision.fraction > 0.8 and not decision.capped
    assert 0 <= decision.phases["generation"].spare < 0.1 * GIB


@pytest.mark.parametrize(
    ("overrides", "sequences"),
    [
        ([], 256),
        (["data.train_batch_size=8"], 256),
        (["data.train_batch_size=8", "trainer.val_before_train=False"], 32),
        (["data.train_batch_size=80", f"{ROLLOUT}.multi_turn.enable=True"], 320),
    ],
    ids=["a full batch", "validation", "a small batch", "conversations that wait"],
)
def test_auto_takes_no_more_than_the_workload_can_fill(overrides, sequences):
    decision = tuner(*overrides, *OFFLOADED).budget().tightest
    assert decision.capped and sequences * 1024 < decision.tokens < (sequences + 16) * 1024
    assert decision.fraction * decision.free[0] > 8 * GIB + decision.tokens * TOKEN


def test_adams_state_is_counted_before_it_exists():
    """Both jobs find the same free memory at launch, but only one gains 8 bytes a parameter that stay."""
    resident, offloaded = (
        tuner(*FILLS_ANY_CARD, *flags, free=[60] * 4, trained=2).budget() for flags in ([], OFFLOADED)
    )
    assert (offloaded.tightest.tokens - resident.tightest.tokens) * TOKEN == pytest.approx(16 * GIB, abs=0.1 * GIB)


def test_uneven_ranks_are_sized_for_the_tightest_and_explained():
    uneven, even = (tuner(*FILLS_ANY_CARD, *OFFLOADED, free=free).budget() for free in ([70, 70, 70, 55], [55] * 4))
    assert uneven.tightest.tokens == even.tightest.tokens and uneven.tightest.phases["generation"].rank == 3
    assert "over 10% apart" in report.warnings(uneven)[0] and not report.warnings(even)


def test_each_replica_is_sized_for_its_own_gpus():
    budget = tuner(*FILLS_ANY_CARD, *OFFLOADED, free=[79] * 4 + [55] * 4).budget()
    roomy, tight = budget.decisions
    assert (roomy.tokens - tight.tokens) * TOKEN == pytest.approx(24 * GIB, abs=0.1 * GIB)
    assert budget.tightest is tight and "all replicas" in report.decisions(budget)[-1]


@pytest.mark.parametrize(
    ("override", "fraction"),
    [(f"{ROLLOUT}.gpu_memory_utilization=0.6", 0.6), (f"+{ROLLOUT}.engine_kwargs.sglang.mem_fraction_static=0.5", 0.5)],
)
def test_the_users_fraction_is_kept_beside_what_auto_would_be(override, fraction):
    budget, auto = tuner(override, *OFFLOADED).budget(), tuner(*OFFLOADED).budget()
    assert (budget.tightest.fraction, budget.tightest.capped, budget.shortfall) == (fraction, False, None)
    assert f"yours; auto would be {auto.tightest.fraction}" in report.decisions(budget)[0]


@pytest.mark.parametrize(("fraction", "where"), [(0.05, "KV cache"), (0.99, "generation")])
def test_a_fraction_that_cannot_work_gets_the_range_that_can(fraction, where):
    def budget(value):
        return tuner(f"{ROLLOUT}.gpu_memory_utilization={value}", free=[70] * 4).budget()

    refused = budget(fraction)
    lowest, highest = refused.tightest.workable
    assert (refused.shortfall.where, refused.shortfall.certain) == (where, True)
    assert f"from {lowest} to {highest} can work" in report.trouble(refused)
    assert [bool(budget(f).shortfall) for f in (lowest - 0.002, lowest, highest, highest + 0.002)] == [1, 0, 0, 1]


def unmeasurable(*overrides):
    def measure(arguments):
        raise ConfigError("SGLang cannot build this model")

    job = tuner(*overrides)
    return decide_launch(job.spec, job.snapshots, FIELDS, measure)


@pytest.mark.parametrize("value", ["auto", "null"])
def test_auto_is_refused_if_the_engine_cannot_be_measured(value):
    with pytest.raises(ConfigError, match=r"auto cannot be worked out .*cannot build this model.* to a number"):
        unmeasurable(f"{ROLLOUT}.gpu_memory_utilization={value}").launch(0)


@pytest.mark.parametrize("value", [0.5, 0.7])
def test_a_number_stands_with_a_warning_if_the_engine_cannot_be_measured(value):
    outcome = unmeasurable(f"{ROLLOUT}.gpu_memory_utilization={value}")
    assert outcome.launch(0).arguments["mem_fraction_static"] == value
    assert "neither tuned nor checked" in outcome.warnings[0] and "cannot build this model" in outcome.warnings[0]


def test_fp8_is_offered_before_more_nodes():
    short = tuner(*OFFLOADED, weights=320)
    measure = short.measure
    short.measure = lambda given: replace(measure(given), weights=(40 if "quantization" in given else 80) * GIB)
    short.fields = {**short.fields, "head_dim": 128}
    assert short.remedy() == [f"{ROLLOUT}.quantization=fp8"]


def test_where_the_workload_caps_the_cache_the_fraction_is_still_the_highest_that_is_safe():
    decision = tuner(*OFFLOADED, f"{ROLLOUT}.max_num_seqs=4").budget().tightest
    assert decision.capped and decision.fraction == decision.workable[1]


def test_an_estimate_alone_refuses_no_job():
    short = tuner(f"{ROLLOUT}.gpu_memory_utilization=0.97", *OFFLOADED).budget().shortfall
    assert short.nbytes > 0 and not short.certain


@pytest.mark.parametrize(
    ("overrides", "sizes", "remedy"),
    [
        ([], {"free": [50] * 4, "trained": 3, "weights": 112}, [f"{MEGATRON}.optimizer_offload=True"]),
        ([], {"free": [50] * 4, "trained": 3, "weights": 240}, OFFLOADED[::-1]),
        (OFFLOADED, {"free": [79] * 8, "weights": 320}, [f"{ROLLOUT}.tensor_model_parallel_size=8"]),
        (OFFLOADED, {"weights": 320}, ["trainer.nnodes=2", f"{ROLLOUT}.tensor_model_parallel_size=8"]),
        ([f"{ROLLOUT}.gpu_memory_utilization=0.99"], {}, [f"{ROLLOUT}.gpu_memory_utilization=auto"]),
        ([*OFFLOADED, f"{OURS}.sleep=keep"], {"trained": 3, "weights": 120}, [f"{OURS[1:]}.sleep=auto"]),
        (OFFLOADED, {"weights": 3200}, None),
    ],
)
def test_a_job_that_does_not_fit_gets_the_smallest_change(overrides, sizes, remedy):
    unfit = tuner(*overrides, **sizes)
    assert unfit.budget().shortfall.certain and unfit.remedy() == remedy


LARGE = {"trained": 2.5, "weights": 80}


@pytest.mark.parametrize(
    ("overrides", "sizes", "sleep"),
    [
        ([], {}, "keep"),
        ([], LARGE, "drop"),
        ([f"+{ROLLOUT}.quantization=fp8"], LARGE, "drop"),
        ([f"{ROLLOUT}.free_cache_engine=False"], LARGE, "keep"),
        (["actor_rollout_ref.model.lora.rank=8"], LARGE, "keep"),
        ([f"{ACTOR}.optim.optimizer=muon"], {}, "drop"),
        ([f"{OURS}.sleep=backup"], {}, "backup"),
    ],
)
def test_what_sleep_does(overrides, sizes, sleep):
    budget = tuner(*OFFLOADED, *overrides, **sizes).budget()
    assert budget.tightest.sleep == sleep and not budget.shortfall and not budget.short_hosts


@pytest.mark.parametrize(
    ("mode", "gets_syncs", "sleep", "most"), [("colocated", False, "backup", 0.5), ("standalone", True, "keep", 0.9)]
)
def test_replicas_without_our_trainer(mode, gets_syncs, sleep, most):
    alone = tuner(*FILLS_ANY_CARD)
    alone.spec = replace(alone.spec, trainer=None, mode=mode, gets_syncs=gets_syncs)
    alone.snapshots = [replace(snapshot, parameters={}) for snapshot in alone.snapshots]
    decision = alone.budget().tightest
    assert decision.sleep == sleep and decision.fraction == pytest.approx(most, abs=0.03)


def test_a_replica_that_gets_no_sync_stays_on_the_gpu_if_the_host_has_no_room():
    judge = tuner(weights=30, host=Host(20 * GIB, 200 * GIB))
    judge.spec = replace(judge.spec, trainer=None, mode="colocated", gets_syncs=False)
    judge.snapshots = [replace(snapshot, parameters={}) for snapshot in judge.snapshots]
    assert judge.budget().tightest.sleep == "keep"


def test_the_bucket_shrinks_to_what_is_free_unless_it_is_set():
    assert tuner(*OFFLOADED).budget().bucket == 512 * MIB
    tight = tuner(*OFFLOADED, weights=265).budget()
    assert tight.bucket < 512 * MIB and not tight.shortfall
    assert tuner(*OFFLOADED, f"{OURS}.bucket_mb=2048", weights=265).budget().shortfall.where == "sync"


def test_a_cgroup_limit_below_what_offload_needs_is_a_warning_with_both_figures():
    budget = tuner(*OFFLOADED, **LARGE, host=Host(50 * GIB, 64 * GIB)).budget()
    (warning,) = report.warnings(budget)
    assert budget.short_hosts["node"] > 4 * 2.5 * 8 * GIB and not budget.shortfall
    assert f"{report.gib(budget.short_hosts['node'])} GiB more" in warning
    assert "50.0 GiB free under its cgroup limit of 64.0 GiB" in warning


@pytest.mark.parametrize(("sleep", "copies"), [("drop", 1), ("backup", 0), ("keep", 0)])
def test_the_host_must_hold_the_engine_through_its_first_sleep_only_if_the_export_is_not_traced(sleep, copies):
    def needed(*overrides):
        return tuner(f"{OURS}.sleep={sleep}", *overrides, host=Host(0, None)).budget().short_hosts["node"]

    assert needed(f"+{ROLLOUT}.quantization=fp8") == needed()
    assert needed(f"+{MEGATRON}.override_transformer_config.fp8_param=True") - needed() == copies * 32 * GIB


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/pod/job", "pod", {"max": 1000, "current": 700, "stat": "anon 500\ninactive_file 200"}),
        ("0::/seen/from/outside", "", {"max": 1000, "current": 700, "stat": "active_file 200"}),
        ("4:cpu,memory:/pod", "memory/pod", {"limit_in_bytes": 1000, "usage_in_bytes": 500, "stat": "rss 500"}),
    ],
)
def test_the_cgroup_limit_is_found(tmp_path, line, folder, files):
    assert measure_host(tmp_path).limit is None
    texts = {f"sys/fs/cgroup/{folder}/memory.{name}": value for name, value in files.items()}
    for name, text in {"proc/self/cgroup": line, "sys/fs/cgroup/pod/job/memory.max": "max", **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert measure_host(tmp_path) == Host(500, 1000)


def test_a_cache_that_cannot_wake_fails_with_the_shortfall():
    card = {"free": 8 * GIB, "cached": 2 * GIB}
    device = SimpleNamespace(
        mem_get_info=lambda: (card["free"], 80 * GIB),
        empty_cache=lambda: card.update(free=card["free"] + card["cached"], cached=0),
        memory_allocated=lambda: 60 * GIB,
        synchronize=lambda: None,
    )
    check_room(RankGroup(1), {"kv_cache": 10 * GIB}, device)
    with pytest.raises(SyncError, match=r"rank 0: the engine's KV cache cannot wake: .* so 3.0 GiB are missing"):
        check_room(RankGroup(1), {"kv_cache": 13 * GIB}, device)


@given(jobs)
def test_auto_fits_every_phase_and_no_larger_cache_would_be_used_or_fit(job):
    for number, decision in enumerate(decide(job).decisions):
        if decision.shortfall is None:
            assert all(usage.spare >= 0 for usage in decision.phases.values())
            assert job.sequence_tokens <= decision.tokens <= (job.useful_tokens or decision.tokens)
            assert decision.fraction * decision.free[0] + 1 >= job.engine.weights + decision.tokens * TOKEN
            if decision.tokens != job.useful_tokens:
                larger = replace(job, fraction=decision.fraction + 0.002, sleep=decision.sleep)
                assert decide(larger).decisions[number].shortfall


@given(st.lists(st.integers(0, 9), max_size=8), st.integers(1, 30))
def test_the_smallest_change_is_enough_and_has_nothing_to_spare(gains, needed):
    found = smallest_change(gains, lambda some: sum(some) >= needed)
    if sum(gains) < needed:
        assert found is None
    else:
        assert needed <= sum(found) < needed + min(found)


def activations(*overrides):
    parts = tuner(*OFFLOADED, *overrides).budget().tightest.phases["training"].parts
    return next(part.nbytes for part in parts if part.name == "activations")


def test_the_verdict_is_the_tables_own_figure_with_every_sequence_at_its_longest():
    job = [*OFFLOADED, f"{ACTOR}.ppo_micro_batch_size_per_gpu=8", "data.max_response_length=30000"]
    budget = tuner(*job).budget()
    assert (budget.shortfall.where, budget.shortfall.nbytes) == ("training", -budget.tightest.phases["training"].spare)


def test_a_partial_recomputation_keeps_the_other_layers_activations():
    def recomputing(method, layers):
        settings = {"granularity": "full", "method": method, "num_layers": layers}
        return activations(*(f"{MEGATRON}.override_transformer_config.recompute_{k}={v}" for k, v in settings.items()))

    least, most = recomputing("uniform", 1), activations()
    assert least == recomputing("block", 4) < recomputing("block", 3) < recomputing("block", 1) < most
    assert recomputing("block", 2) == pytest.approx((least + most) / 2)
    assert least < recomputing("uniform", 2) < recomputing("uniform", 4) < most


def test_where_sequences_are_split_a_lower_token_limit_is_the_remedy():
    limit = f"{ACTOR}.ppo_max_token_len_per_gpu"
    job = [
        f"{MEGATRON}.context_parallel_size=4",
        f"{ACTOR}.use_dynamic_bsz=True",
        "data.max_response_length=399488",
        f"{limit}=800000",
    ]
    remedy = tuner(*job, weights=1, trained=0.1).remedy()
    assert f"{limit}=100000" in remedy and "nnodes" not in " ".join(remedy)


def test_no_fraction_is_offered_for_weights_that_are_larger_than_the_card():
    budget = tuner(f"{ROLLOUT}.gpu_memory_utilization=0.6", weights=400).budget()
    assert "no fraction can work" in report.settings(budget)["gpu_memory_utilization"]


@given(jobs, st.booleans())
def test_staging_never_makes_a_job_fail_and_is_counted_where_it_is_taken(job, beside_requests):
    without = replace(job, deltas=Deltas(beside_requests=beside_requests))
    budget = decide(replace(job, deltas=Deltas(staging=None, beside_requests=beside_requests)))
    assert (budget.shortfall is None) == (decide(without).shortfall is None)
    for decision in budget.decisions:
        for usage in decision.phases.values():
            assert sum(part.nbytes for part in usage.parts if part.name == "staged delta") == decision.staging


def test_an_engine_apart_gets_staging_from_its_kv_cache_and_the_trainers_host_holds_a_copy():
    apart = f"{ROLLOUT}.nnodes=1", f"{ROLLOUT}.checkpoint_engine.backend=sglang_fast", *FILLS_ANY_CARD

    def launch(*overrides):
        trainers = tuner(*apart, *overrides)
        snapshots = [replace(each, parameters={}) for each in trainers.snapshots]
        spec, _ = standalone_job(trainers.spec)
        (found,) = decide_launch(spec, snapshots, trainers.fields, trainers.measure).launches
        copies = sum(part.nbytes for part in trainers.budget().fullest_host if part.name == "copy for deltas")
        return found.options.staging_mb, copies // GIB, found.arguments["mem_fraction_static"]

    off, auto, more = launch(f"{OURS}.staging_mb=0"), launch(), launch(f"{OURS}.staging_mb=2000")
    assert (off[:2], auto[:2], more[:2]) == ((0, 0), (409, 32), (2000, 32))
    assert off[2] > auto[2] > more[2] and auto[2] > launch(f"{OURS}.in_flight=continue")[2]
