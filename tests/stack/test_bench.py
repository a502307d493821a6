"""`verl-sglang-fast bench`, on a tiny model."""

import json
import subprocess
import sys

import msgspec
import pytest

from verl_sglang_fast.cli.bench.async_results import AsyncResults
from verl_sglang_fast.cli.bench.grpo_results import GrpoResults
from verl_sglang_fast.cli.bench.results import Fp8Results, MergedResults

pytestmark = [pytest.mark.stack, pytest.mark.long]

COMMAND = [sys.executable, "-m", "verl_sglang_fast"]


def test_bench_times_and_checks_every_contender(checkpoints, tmp_path):
    folder = tmp_path / 'a model, "quoted"'
    folder.mkdir()
    (folder / "config.json").write_bytes((checkpoints("qwen3-moe")[0] / "config.json").read_bytes())
    bench = subprocess.run([*COMMAND, "bench", "--json", "--model", folder], capture_output=True, text=True)
    assert bench.returncode == 0, bench.stderr
    contenders = json.loads(bench.stdout)["contenders"]
    assert {"per_tensor", "stock", "flattened_bucket", "stream", "direct", "device_copy"} <= contenders.keys()
    assert all(contenders[f"{name}_offloaded"]["switch_s"] > 0 for name in ("stock", "direct"))
    assert all(found["exact"] and found["sync_s"] > 0 for found in contenders.values())
    assert all(contenders[name]["switch_s"] > 0 < contenders[name]["first_sync_s"] for name in ("stock", "direct"))


@pytest.mark.parametrize(("part", "kind", "count"), [("fp8", Fp8Results, 7), ("merged", MergedResults, 4)])
def test_bench_times_and_checks_syncs_that_compute(part, kind, count):
    bench = subprocess.run([*COMMAND, "bench", "--part", part, "--json"], capture_output=True, text=True)
    assert bench.returncode == 0, bench.stderr
    results = msgspec.json.decode(bench.stdout, type=kind)
    print(results.as_text())
    assert len(results.contenders) == count and all(found.exact for found in results.contenders.values())


def test_bench_times_what_a_sync_costs_running_requests():
    bench = subprocess.run([*COMMAND, "bench", "--part", "async", "--json"], capture_output=True, text=True)
    assert bench.returncode == 0, bench.stderr
    results = msgspec.json.decode(bench.stdout, type=AsyncResults)
    print(results.as_text())
    assert results.exact and results.gap_s["continue"] < results.gap_s["verl"] / 2
    assert [round(delta.changed, 3) for delta in results.deltas] == [0.006, 0.01, 0.02, 0.02]
    assert [delta.offloaded for delta in results.deltas] == [False, False, False, True] and results.deltas[-1].offload_s
    assert all(0 < delta.pause_s < delta.waiting_s for delta in results.deltas)


@pytest.mark.timeout(2400)
def test_bench_times_whole_steps_under_stock_and_each_mode():
    bench = subprocess.run([*COMMAND, "bench", "--part", "grpo", "--json"], capture_output=True, text=True)
    assert bench.returncode == 0, bench.stderr
    results = msgspec.json.decode(bench.stdout, type=GrpoResults)
    print(results.as_text())
    assert len(results.rollouts) == 6 and results.plain_copy_s > 0
    for name, run in results.rollouts.items():
        assert all(seconds > 0 for part, seconds in run.parts_s.items() if part not in ("idle", "moves"))
        assert "resident" in name or run.parts_s["moves"] > 0
        assert sum(run.parts_s.values()) == pytest.approx(run.step_s, rel=0.25)
        assert not name.startswith("sglang_fast") or run.parts_s["idle"] < 0.2
