"""What `try` changes in a job, and what it reads from a log."""

import math

import pytest
from harness.jobs import ACTOR, OURS, ROLLOUT, verl_job
from omegaconf import OmegaConf

from verl_sglang_fast.cli.log_follower import LogFollower
from verl_sglang_fast.cli.trial.results import Trial, read_steps, summarise
from verl_sglang_fast.intercept.hydra_job import change_for_trial

USERS = (
    *("trainer.save_freq=5", "trainer.default_local_dir=/theirs", "trainer.default_hdfs_dir=hdfs://theirs"),
    *("trainer.resume_mode=resume_path", "trainer.resume_from_path=/theirs/global_step_5", "trainer.logger=[wandb]"),
    *("trainer.rollout_data_dir=/theirs", "trainer.validation_data_dir=/theirs", f"{ROLLOUT}.trace.backend=weave"),
    *(f"{ROLLOUT}.gpu_memory_utilization=auto", f"{ACTOR}.optim.lr_warmup_steps=100", f"{OURS}.bucket_mb=64"),
)


@pytest.mark.parametrize(("rollout", "fraction", "every"), [("sglang", 0.5, None), ("sglang_fast", "auto", 1)])
def test_a_trial_keeps_nothing_of_the_users_checkpoints_or_loggers(rollout, fraction, every):
    config = verl_job(*USERS)
    change_for_trial(config, rollout, 2, "/scratch")
    text = OmegaConf.to_yaml(config)
    assert "theirs" not in text and "wandb" not in text and "weave" not in text
    trainer, ours = config.trainer, config.actor_rollout_ref.rollout
    assert (trainer.save_freq, trainer.resume_mode, trainer.total_training_steps) == (-1, "disable", 2)
    assert (ours.name, ours.gpu_memory_utilization) == (rollout, fraction)
    assert (ours.custom.sglang_fast.get("verify_every"), ours.custom.sglang_fast.bucket_mb) == (every, 64)


def log_of(*steps):
    lines = ["sglang_fast:   generation, rank 3:     1,079.2 GiB - 1.0 trainer"]
    for number, (seconds, proved) in enumerate(steps, 1):
        lines.append(
            f"\x1b[36m(Runner pid=1)\x1b[0m step:{number} - timing_s/step:np.float64({seconds}) - sglang_fast/path:2 - "
            f"sglang_fast/proved:{proved} - sglang_fast/proof_s:4.0 - sglang_fast/sync_s:4.25 - "
            f"sglang_fast/wake_s:2e-05 - sglang_fast/least_free_gib:{1010 - number}"
        )
    return "\n".join(lines)


def test_times_leave_out_the_first_step_and_the_proofs():
    run = summarise("sglang_fast", None, log_of((100, 1), (10, 1), (12, 0)))
    assert (run.steps, run.step_s, run.sync_s, run.wake_s, run.path) == (3, 7, 0.25, 2e-05, "direct")
    assert (run.syncs, run.proved_syncs, run.gpu_peak_gib) == (3, 2, pytest.approx(72.2))


def test_an_agreement_of_nan_is_the_lowest_and_a_failure():
    line = "step:{} - timing_s/step:1 - sglang_fast/path:2 - training/rollout_actor_probs_pearson_corr:{}"
    run = summarise("sglang_fast", None, "\n".join(map(line.format, (1, 2, 3), (0.999, "np.float64(nan)", 0.99))))
    assert math.isnan(run.lowest_agreement) and run.failure == "the agreement is nan"


def test_the_speed_of_the_exchange_is_shown_where_the_job_has_one():
    def text(log):
        return Trial(True, True, None, [summarise("sglang_fast", None, log)], None, {}, {}).as_text()

    assert "exchange" not in text(log_of((1, 1)))
    log = log_of((1, 1)) + " - sglang_fast/local_gb_per_s:312.46 - sglang_fast/remote_gb_per_s:44"
    assert "The exchange carries 312.5 GB/s a rank within a host, and 44.0 GB/s a rank between hosts." in text(log)


def test_a_line_that_ray_forwards_in_two_parts_loses_no_figure():
    log, worker = log_of((100, 1), (10.5, 1)), "\x1b[36m(Runner pid=1)\x1b[0m "
    between = f"\n{worker}Progress: 100% - done\n(Other pid=2) a - timing_s/step:99\n{worker}"
    for cut in range(log.rindex("timing_s/step"), log.rindex(" - ") + 1):
        assert read_steps(log[:cut] + between + log[cut:]) == read_steps(log)


def test_the_fully_asynchronous_trainer_logs_each_step_one_sync_late():
    lines = []
    for sync in range(5):
        lines.append(f"step:{sync} - sglang_fast/path:2 - sglang_fast/proved:1 - sglang_fast/proof_s:{10 * sync}")
        if (step := sync - 1) > 0:
            times = f"timing_s/timing_s/param_sync:{10 * step + 0.5} - timing_s/step:{10 * step + 2}"
            lines.append(f"step:{sync} - training/global_step:{step}.0 - {times}")
    run = summarise("sglang_fast", None, "\n".join(lines))
    assert (run.steps, run.step_s, run.update_weights_s, run.syncs, run.proved_syncs) == (3, 2, 0.5, 5, 5)


def test_a_stock_run_that_fails_is_a_row():
    runs = [summarise("sglang", "OutOfMemoryError", "nothing"), summarise("sglang_fast", None, log_of((9, 1)))]
    _, stock, ours, *_, verdict = Trial(True, True, None, runs, 70.0, {}, {}).as_text().splitlines()
    assert stock.startswith("sglang (failed: OutOfMemoryError)") and "1 of 1" in ours and ours.endswith("70.0")
    assert verdict == "Every sync was proved bit-exact."


@pytest.mark.parametrize(
    ("line", "crashed"),
    [
        ("[2026-01-02 03:04:05 TP1] Scheduler hit an exception: Traceback (most recent call last):", True),
        ("Subprocess scheduler_0 (pid=12) crashed with exit code -9. Triggering SIGQUIT for cleanup...", True),
        ("Error in a reward: Traceback (most recent call last):", False),
    ],
)
def test_a_crash_of_the_engine_is_found_in_the_log(tmp_path, line, crashed):
    follower, text = LogFollower(log := tmp_path / "log"), f"{log_of((9, 1))}\n(SGLangHttpServer pid=7) {line}\n"
    lines = []
    for length in (10, len(text) - 30, len(text)):  # a look may fall in the middle of a line
        log.write_text(text[:length])
        lines += follower.new_lines()
    assert lines == text.splitlines() and follower.crash_line == (3 if crashed else None)
