"""The real verl and SGLang, edited as a later release might be."""

import os
import subprocess
import sys

import pytest
from harness import checkouts
from harness.jobs import ACTOR, GRPO, ROLLOUT

from verl_sglang_fast.portable.environment import portable_environment

pytestmark = pytest.mark.stack

CHECK = """
import sys
from harness.jobs import verl_job
from verl_sglang_fast.glue.verl09.preflight.checks import check_config
check_config(verl_job(*sys.argv[1:]))
assert "verl" not in sys.modules and "sglang" not in sys.modules
"""
UP_TO_RAY = "import ray, runpy, sys; ray.init = lambda **_: sys.exit(7); runpy.run_module(%r, None, '__main__', True)"
REQUESTS = "srt/managers/io_struct.py"
NO_SLEEP_HOOK = ("srt/managers/scheduler_update_weights_mixin.py", "_export_static_state", "_stash")
NO_LORA_FIELD = (REQUESTS, "serialized_tensors:", "blob:")
NO_POOL_SIZE = ("srt/model_executor/pool_configurator.py", "_cell_size", "_bytes_per_token")


def python(root, code, *arguments):
    env = portable_environment("cpu")
    env["PYTHONPATH"] = os.pathsep.join([str(root), env["PYTHONPATH"], os.path.dirname(checkouts.__file__) + "/.."])
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=env, cwd=root)


def test_a_git_checkout_of_verl_is_admitted_with_one_warning(tmp_path):
    checkouts.edited(tmp_path, "verl", [("version/version", "0.9.1", "0.10.0.dev")])
    line = [*GRPO, f"{ACTOR}.use_dynamic_bsz=True", f"{ROLLOUT}.name=sglang_fast"]
    done = python(tmp_path, UP_TO_RAY % "verl.trainer.main_ppo", *line)
    assert done.returncode == 7, done.stderr
    assert (done.stdout + done.stderr).count(f"has not been tested with verl 0.10.0.dev at {tmp_path}") == 1


def test_all_misses_are_listed_at_once(tmp_path):
    checkouts.edited(tmp_path, "sglang", [NO_SLEEP_HOOK, NO_LORA_FIELD, (REQUESTS, "flush_cache:", "flush:")])
    checkouts.edited(tmp_path, "verl", [("workers/engine_workers.py", "def init_model(", "def build(")])
    said = python(tmp_path, CHECK).stderr
    for name in ("_export_static_state", "ReqInput.flush_cache", "Worker.init_model", "unavailable: a LoRA adapter"):
        assert name in said.partition("ConfigError: sglang_fast cannot run on")[2], said


@pytest.mark.parametrize(
    ("edit", "feature", "using_it"),
    [
        (NO_LORA_FIELD, "a LoRA adapter", "actor_rollout_ref.model.lora.rank=8"),
        (NO_POOL_SIZE, "memory tuning", f"{ROLLOUT}.gpu_memory_utilization=auto"),
    ],
)
def test_a_missing_optional_seam_turns_off_only_its_feature(tmp_path, edit, feature, using_it):
    checkouts.edited(tmp_path, "sglang", [edit])
    without = python(tmp_path, CHECK)
    assert without.returncode == 0 and f"Turned off on these releases: {feature}, for want of" in without.stderr
    assert f"- {feature} needs sglang.srt." in python(tmp_path, CHECK, using_it).stderr


def test_a_pair_that_verl_cannot_drive_is_refused_with_that_reason(tmp_path):
    checkouts.edited(tmp_path, "sglang", [("srt/utils/common.py", "def set_ulimit(", "def raise_limits(")])
    said = python(tmp_path, CHECK).stderr
    assert "this verl cannot drive this SGLang under any name" in said and "sglang.srt.utils.set_ulimit" in said


def test_a_request_with_a_field_that_sglang_would_ignore_is_not_sent(tmp_path):
    checkouts.edited(tmp_path, "sglang", [(REQUESTS, "    tags:", "    kinds:")])
    code = """
import socket
from verl_sglang_fast.glue.sglang.client import SGLangClient
with socket.create_server(("127.0.0.1", 0)) as server:
    SGLangClient(*server.getsockname(), timeout_s=1).resume(["kv_cache"])
"""
    assert "would ignore tags in a request to /resume_memory_occupation" in python(tmp_path, code).stderr


def test_a_job_with_another_rollout_runs_whatever_becomes_of_what_we_hook(tmp_path):
    edits = [
        ("workers/engine_workers.py", "def init_model(", "def build("),
        ("workers/rollout/base.py", "_ROLLOUT_REGISTRY", "_CLASSES"),
        ("workers/rollout/replica.py", "name: str, loader: Callable", "name: str, factory: Callable"),
        ("workers/rollout/replica.py", "_registry[name] = loader", "_registry[name] = factory"),
        ("workers/rollout/llm_server.py", "async def generate(", "async def complete("),
        ("trainer/main_ppo.py", "def run_ppo(config,", "def run_ppo(version, *, config,"),
        ("trainer/main_ppo.py", "run_ppo(config, ", "run_ppo(2, config=config, "),
    ]
    checkouts.edited(tmp_path, "verl", edits)
    hooked = "import verl.workers.engine_workers, verl.workers.rollout.llm_server; "
    line = [*GRPO, f"{ACTOR}.use_dynamic_bsz=True", f"{ROLLOUT}.name=vllm"]
    done = python(tmp_path, hooked + UP_TO_RAY % "verl.trainer.main_ppo", *line)
    assert done.returncode == 7 and "sglang_fast" not in done.stderr, done.stderr
