"""The commands on a CPU where Transformer Engine, Apex and FlashAttention are installed, as in verl's image."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import published
from harness.jobs import GRPO
from harness.processes import te_overlay

from verl_sglang_fast.portable.environment import portable_environment

pytestmark = pytest.mark.stack

COMMAND = ["-m", "verl_sglang_fast"]
LIBRARIES = ["transformer_engine", "apex", "amp_C", "flash_attn"]


@pytest.fixture(autouse=True)
def image(monkeypatch):
    folders = [str(Path(__file__).parents[1] / "harness" / "users_image"), str(Path(__file__).parents[1]), te_overlay()]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def python(*arguments, env=None):
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_only_a_run_on_the_cpu_is_kept_from_the_libraries():
    find = f"from importlib.util import find_spec; print(*filter(find_spec, {LIBRARIES}))"
    assert python("-c", find).split() == LIBRARIES
    assert (
        python("-c", find, env={**portable_environment("cpu"), "VERL_SGLANG_FAST_PORTABLE": "cuda"}).split()
        == LIBRARIES
    )
    assert python("-c", find, env=portable_environment("cpu")).split() == []


@pytest.mark.long
def test_the_demo_trains():
    assert python("-c", "from transformer_engine.pytorch.optimizers import FusedAdam; print('yes')").endswith("yes\n")
    assert python(*COMMAND, "demo", "--steps", "2").count("direct") == 2


@pytest.mark.long
def test_plan_answers(tmp_path):
    folder = published.config_only(tmp_path, "Moonlight-16B", num_hidden_layers=4, n_routed_experts=16)
    figures = json.loads(python(*COMMAND, "plan", "--json", *GRPO, f"actor_rollout_ref.model.path={folder}"))
    assert (figures["fits"], figures["path"]) == (True, "direct")
