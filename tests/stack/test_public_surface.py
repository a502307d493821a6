"""What programs written against a release rely on. Add to these lists; never remove or rename an entry."""

import ast
import dataclasses
import json
import re
from importlib import metadata, util
from pathlib import Path

import pytest
from harness import published
from harness.jobs import GRPO, RECIPES
from harness.processes import started

from verl_sglang_fast import PATHS_BY_CODE, ROLLOUT_NAME
from verl_sglang_fast.cli.bench import grpo_results, results
from verl_sglang_fast.cli.doctor.checks import Finding
from verl_sglang_fast.cli.trial.results import Run, Trial
from verl_sglang_fast.options import PREFIX, Options

DOCS = RECIPES.with_name("docs")
DEFAULTS = {
    "path": "auto",
    "bucket_mb": "auto",
    "sleep": "auto",
    "verify_every": 0,
    "timeout_s": 900,
    "offload": "flags",
    "max_logprob_gap": 0.5,
    "in_flight": "restart",
    "staging_mb": "auto",
}
CHOICES = {
    "path": ["auto", "direct", "stream"],
    "sleep": ["auto", "keep", "drop", "backup"],
    "offload": ["flags", "auto", "stock"],
    "in_flight": ["restart", "continue"],
}
FLAGS = {
    "plan": ["--gpu-memory-gb", "--nvlink-gpus", "--json", "--config-name", "-cn", "--config-path", "-cp"],
    "try": ["--steps", "--json"],
    "doctor": ["--address", "--py-executable", "--json"],
    "demo": ["--model", "--rollout", "sglang_fast", "sglang", "--steps"],
    "bench": [
        "--model",
        "--json",
        "--part",
        "sync",
        "stock",
        "fp8",
        "async",
        "grpo",
        "kernel",
        "fetch",
        "scale",
        "--contenders",
    ],
}
METRICS = [
    "sleep_s",
    "wake_s",
    "sync_s",
    "path",
    "bytes",
    "proved",
    "offload_s",
    "switch_s",
    "least_free_gib",
    "proof_s",
    "local_gb_per_s",
    "remote_gb_per_s",
]
PLAN_KEYS = [
    *("fits", "missing_bytes", "missing_for", "fits_with", "gpu_memory_gib", "gpu_memory_utilization", "sleep"),
    *("engine_weights_gib", "kv_cache_gib", "kv_cache_tokens", "bucket_mb", "path", "path_reason", "phases_gib"),
    *("received_gib_per_rank", "stock_received_gib_per_rank", "host_gib_per_node", "warnings", "kept_on_gpu"),
    *("standalone_path", "standalone_received_gib_per_rank", "standalone_engine_weights_gib"),
    *("trainable_parameters_per_rank", "frozen_parameters_per_rank"),
    *("exchange_channels", "exchange_local_peers", "exchange_remote_peers"),
]
PHASES = ["launch", "generation", "sleep", "training", "sync", "waking"]
PARTS = [
    *("trainer process", "engine process and graphs", "margin", "trainer growth", "trainer tensors"),
    *("engine weights", "KV cache", "activations", "sync buffers", "exchange"),
]
RECIPE_VARIABLES = [
    *("MODEL_PATH", "TRAIN_FILES", "VAL_FILES", "CHECKPOINT_DIR", "DIST_CKPT_PATH", "NNODES", "GPUS_PER_NODE"),
    *("TP", "PP", "EP", "ETP", "ROLLOUT_TP", "FIRST_LAYERS", "LAST_LAYERS", "MICRO_BATCH", "DRY_RUN"),
    *("GPU_MEMORY_GB", "PYTHON", "ROLLOUT_FP8"),
]
BENCH_KEYS = {
    "SyncResults": "model device versions tensors model_bytes largest_tensor_bytes export_alone_s "
    "load_weights_alone_s contenders",
    "Contender": "sync_s exact scaled bucket_mb switch_s first_sync_s extra_gpu_bytes gpu_bytes_left "
    "extra_host_bytes sync_runs_s switch_runs_s",
}


def test_the_rollouts_name_and_its_options():
    assert (ROLLOUT_NAME, PREFIX) == ("sglang_fast", "actor_rollout_ref.rollout.custom.sglang_fast")
    assert DEFAULTS.items() <= dataclasses.asdict(Options()).items()
    for name, values in CHOICES.items():
        assert [getattr(Options.from_custom({"sglang_fast": {name: value}}), name) for value in values] == values


@pytest.mark.parametrize("command", FLAGS)
def test_the_commands_and_their_flags(capsys, command):
    (script,) = metadata.entry_points(group="console_scripts", name="verl-sglang-fast")
    assert script.value == "verl_sglang_fast.cli:main"  # scripts that are already installed import it from there
    with pytest.raises(SystemExit, match="0"):
        script.load()([command, "--help"])
    assert set(FLAGS[command]) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_the_keys_of_try():
    assert {"proved", "runs", "planned_gpu_peak_gib", "versions", "job"} <= set(Trial.__struct_fields__)
    times = {f"{name}_s" for name in ("step", "switch", "sleep", "offload", "update_weights", "wake", "sync")}
    others = {"rollout", "failure", "steps", "path", "syncs", "proved_syncs", "lowest_agreement"}
    assert times | others | {"trainer_peak_gib", "gpu_peak_gib", "local_gb_per_s", "remote_gb_per_s"} <= set(
        Run.__struct_fields__
    )


def test_the_keys_of_doctor_and_bench():
    assert Finding._fields == ("check", "status", "detail", "remedy")
    for name, keys in BENCH_KEYS.items():
        assert set(keys.split()) <= set(getattr(results, name).__struct_fields__)
    assert {"device", "rollouts"} <= set(grpo_results.GrpoResults.__struct_fields__)
    run = {"update_weights_s", "update_weights_runs_s", "lowest_agreement"}
    assert run <= set(grpo_results.GrpoRun.__struct_fields__)


@pytest.mark.stack
def test_the_metrics():
    with started("cpu", "harness.verl_config.VerlConfig") as verl:
        assert {f"sglang_fast/{name}" for name in METRICS} <= verl.call("metrics").keys()
    assert PATHS_BY_CODE[:3] == ("stock", "stream", "direct")


@pytest.mark.stack
def test_the_keys_of_plan(tmp_path):
    folder = published.config_only(tmp_path, "Moonlight-16B", num_hidden_layers=2, n_routed_experts=8)
    with started("cpu", "harness.verl_config.VerlConfig") as verl:
        figures = json.loads(json.dumps(verl.call("plan", 80, [*GRPO, f"actor_rollout_ref.model.path={folder}"])))
    assert set(PLAN_KEYS) <= figures.keys() and set(PHASES) <= figures["phases_gib"].keys()
    assert set(PARTS) <= {part for parts in figures["phases_gib"].values() for part in parts}


def test_the_recipes_and_their_variables():
    assert all((RECIPES / f"{name}_grpo.sh").is_file() for name in ("deepseek_v3", "moonlight", "qwen3_30b_a3b"))
    text = "".join(script.read_text() for script in RECIPES.glob("*.sh"))
    assert set(RECIPE_VARIABLES) <= set(re.findall(r"\$\{?(\w+)", text))


def test_the_sharding_manager_is_defined_at_its_path():
    """Only verl 0.5 can import it, which tests/verl05/test_settings.py does."""
    source = Path(util.find_spec("verl_sglang_fast.glue.verl05.manager").origin).read_text()
    bases = {node.name: list(map(ast.unparse, node.bases)) for node in ast.parse(source).body if hasattr(node, "bases")}
    assert bases["FastMegatronSGLangShardingManager"] == ["MegatronSGLangShardingManager"]


def test_the_manual_lists_all_of_it():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    names = [
        *(f"sglang_fast/{name}" for name in ("pause_s", "delta", "changed")),
        *DEFAULTS,
        *PLAN_KEYS,
        *RECIPE_VARIABLES,
        *(f"sglang_fast/{name}" for name in METRICS),
    ]
    assert [name for name in names if f"`{name}`" not in manual] == []
