"""The published models at their real rank counts, traced on meta tensors and planned."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from harness.jobs import verl_job

from verl_sglang_fast.glue.verl.autotune.peers import peers_of
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.portable.environment import portable_environment

pytestmark = [pytest.mark.stack, pytest.mark.long]

ONE_JOB = """
import pathlib, sys, msgspec
from verl_sglang_fast.cli.bench.scale import JOBS, plan_job
name = sys.argv[1]
pathlib.Path("layout.json").write_bytes(msgspec.json.encode(JOBS[name].layout))
pathlib.Path("job.json").write_bytes(msgspec.json.encode(plan_job(name, JOBS[name], pathlib.Path("model"))))
"""


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Moonlight-16B", 15_960_110_208),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("DeepSeek-V3", 671_026_419_200),
    ],
)
def test_every_byte_comes_once_from_its_source_and_traffic_is_even(tmp_path, name, parameters):
    env = {**portable_environment("cpu"), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", ONE_JOB, name], env=env, cwd=tmp_path, check=True)
    job = json.loads((tmp_path / "job.json").read_text())
    assert job["faults"] == []
    assert job["stock_received_bytes"] == pytest.approx(2 * parameters, rel=1e-6)  # the published model, whole
    assert job["most_received_bytes"] <= 1.02 * job["kept_bytes"]
    assert job["most_sent_bytes"] <= 1.15 * job["mean_received_bytes"]
    assert job["stages_in_every_round"] == job["stages"]
    layout = json.loads((tmp_path / "layout.json").read_text())
    actor = replace(parse_job(verl_job()).trainer.actor, **{name: layout[name] for name in ("tp", "pp", "ep", "etp")})
    expected = peers_of(actor, job["ranks"], 8)
    assert 0 < job["local"]["peers"] <= expected.local and job["remote"]["peers"] <= expected.remote
