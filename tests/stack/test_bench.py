"""`verl-sglang-fast bench`, on a tiny model."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.stack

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
