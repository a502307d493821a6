"""What the recipe scripts ask of verl, and the step that prepares their data."""

import json
import os
import re
import subprocess
import sys

import pyarrow.parquet
import pytest
from harness import published
from harness.jobs import ACTOR, MEGATRON, OURS, RECIPES, ROLLOUT
from harness.processes import started
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from verl_sglang_fast.cli.plan.compose import compose_job
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.glue.verl09.preflight.checks import review
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine, needed_edits
from verl_sglang_fast.model_folder import read_config

MODELS = {"deepseek_v3": "DeepSeek-V3", "moonlight": "Moonlight-16B", "qwen3_30b_a3b": "Qwen3-30B-A3B"}
STAGE = f"{MEGATRON}.override_transformer_config.num_layers_in"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Its `python` prints what it is asked to run."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "python").write_text('#!/bin/sh\n[ "$1" = -c ] && exec "$REAL" "$@"\nprintf \'%s\\0\' "$@"\n')
    (folder / "python").chmod(0o755)
    (folder / "data/gsm8k").mkdir(parents=True)
    for split in ("train", "test"):
        (folder / f"data/gsm8k/{split}.parquet").touch()
    for recipe, name in MODELS.items():
        published.config_only(folder / recipe, name)
    return folder


def script(home, recipe, *arguments, **variables):
    env = {"PATH": os.environ["PATH"], "HOME": home, "PYTHON": home / "python", "REAL": sys.executable}
    env = {key: str(value) for key, value in {**env, "MODEL_PATH": recipe, **variables}.items()}
    return subprocess.run([RECIPES / f"{recipe}_grpo.sh", *arguments], env=env, cwd=home, capture_output=True)


def overrides(*args, **variables):
    done = script(*args, **variables)
    assert done.returncode == 0, done.stderr
    flag, module, *rest = done.stdout.decode().split("\0")[:-1]
    assert (flag, module) == ("-m", "verl.trainer.main_ppo")
    return rest


def settings_of(*args, **variables):
    job, _ = compose_job(CommandLine(None, overrides(*args, **variables)))
    return lambda *keys: [OmegaConf.select(job, key) for key in keys]


def reviewed(config, line, fields):
    spec = parse_job(config)
    return review(config, spec, needed_edits(config, spec, line), fields)


def sizes(of):
    kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    trainer = [f"{MEGATRON}.{kind}_parallel_size" for kind in kinds]
    ends = [f"{STAGE}_{end}_pipeline_stage" for end in ("first", "last")]
    return of("trainer.nnodes", *trainer, *ends, f"{ROLLOUT}.tensor_model_parallel_size")


@pytest.mark.parametrize(
    ("recipe", "variables", "expected"),
    [
        ("deepseek_v3", {"GPU_MEMORY_GB": 141}, [32, 1, 16, 16, 1, 4, 1, 16]),
        ("deepseek_v3", {"GPU_MEMORY_GB": 96}, [32, 1, 16, 16, 1, 4, 1, 32]),
        ("deepseek_v3", {"GPU_MEMORY_GB": 80}, [32, 1, 16, 16, 1, 4, 1, 8]),
        ("deepseek_v3", {"NNODES": 1, "PP": 1, "EP": 8, "ROLLOUT_TP": 8}, [1, 1, 1, 8, 1, None, None, 8]),
        ("moonlight", {}, [1, 2, 2, 2, 2, None, 13, 4]),
        ("moonlight", {"LAST_LAYERS": ""}, [1, 2, 2, 2, 2, None, None, 4]),
    ],
)
def test_the_layouts(home, recipe, variables, expected):
    assert sizes(settings_of(home, recipe, **variables)) == expected


@pytest.mark.stack
@pytest.mark.parametrize("recipe", MODELS)
def test_verl_builds_its_dataclasses_and_ignores_no_key(home, checkpoints, recipe):
    line = CommandLine(None, overrides(home, recipe, DIST_CKPT_PATH="/shards", CHECKPOINT_DIR="out"))
    config, _ = compose_job(line)
    assert reviewed(config, line, read_config(home / recipe)) == []
    with started("cpu", "harness.verl_config.VerlConfig") as remote:
        tokenizer = f"actor_rollout_ref.model.tokenizer_path={checkpoints('qwen3')[0]}"
        (home / recipe / "configuration_deepseek.py").write_text(
            (published.CODE / "configuration_deepseek.py").read_text()
        )
        assert remote.call("ignored_keys", [*line.overrides, tokenizer]) == []
        assert remote.call("ignored_keys", [*line.overrides, tokenizer, f"+{STAGE}_no_stage=1"]) == [
            f"{STAGE}_no_stage"
        ]


@pytest.mark.parametrize(
    ("recipe", "layout"), [("deepseek_v3", [16, 1]), ("moonlight", [2, 2]), ("qwen3_30b_a3b", [4, 4])]
)
def test_fp8_comes_with_a_correction_and_a_layout_of_whole_blocks(home, recipe, layout):
    line = CommandLine(None, overrides(home, recipe, ROLLOUT_FP8=1, GPU_MEMORY_GB=80))
    config, _ = compose_job(line)
    assert reviewed(config, line, read_config(home / recipe)) == []
    rollout = config.actor_rollout_ref.rollout
    assert [rollout.tensor_model_parallel_size, rollout.expert_parallel_size] == layout
    assert (rollout.quantization, config.algorithm.rollout_correction.rollout_is) == ("fp8", "token")
    assert settings_of(home, recipe)(f"{ROLLOUT}.quantization", "algorithm.rollout_correction.rollout_is") == [None] * 2


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("deepseek_v3", "64 columns of an expert.* to 1 or 2 or 4 or 8 or 16 with expert_parallel_size=1\\."),
        ("moonlight", "704 columns of the shared experts.* to 1 with expert_parallel_size=1, or to 2 with"),
        ("qwen3_30b_a3b", "192 columns of an expert.* to 1 or 2 with expert_parallel_size=1, or to 4 or 8 with"),
    ],
)
def test_a_layout_that_cuts_a_block_is_refused_with_the_sizes_that_work(home, monkeypatch, recipe, message):
    line = CommandLine(None, overrides(home, recipe, f"{ROLLOUT}.quantization=fp8", GPU_MEMORY_GB=96))
    config, fields = compose_job(line)[0], read_config(home / recipe)
    with pytest.raises(ConfigError, match=message):
        reviewed(config, line, fields)
    monkeypatch.setenv("SGLANG_FP8_IGNORED_LAYERS", "mlp")
    assert "does not apply if" in reviewed(config, line, fields)[0]


def test_shared_experts_that_rays_workers_keep_whole_cut_no_block(home):
    def found(value):
        variable = f"+ray_kwargs.ray_init.runtime_env.env_vars.SGLANG_SHARED_EXPERT_TP1='{value}'"
        in_fp8 = f"{ROLLOUT}.quantization=fp8", f"{ROLLOUT}.expert_parallel_size=4"
        line = CommandLine(None, overrides(home, "moonlight", *in_fp8, variable, GPU_MEMORY_GB=80))
        config, _ = compose_job(line)
        return reviewed(config, line, read_config(home / "moonlight"))

    assert found(1) == []
    with pytest.raises(ConfigError, match="704 columns of the shared experts"):
        found(0)


def test_arguments_come_last_and_paths_become_absolute(home):
    of = settings_of(
        home, "moonlight", f"{ACTOR}.optim.lr=0.5", CHECKPOINT_DIR="out", DIST_CKPT_PATH="data", VAL_FILES="[/a,/b]"
    )
    assert of(f"{ACTOR}.optim.lr", "data.val_files", "trainer.save_freq") == [0.5, ["/a", "/b"], 20]
    shards = "actor_rollout_ref.ref.megatron.dist_checkpointing_path"
    assert of("actor_rollout_ref.model.path", "trainer.default_local_dir", shards) == [
        str(home / name) for name in ("moonlight", "out", "data")
    ]


@settings(max_examples=25)
@given(st.text(" ,'\"\\$`*=[]:;é\n{a", min_size=1, max_size=8).filter(lambda name: "${" not in name))
@example("a, \"b\" it's $(exit 1) \\'\\")
@example("a\n")
def test_any_path_stays_intact(home, name):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    path = home / "odd" / name
    path.mkdir(parents=True, exist_ok=True)
    given_paths = dict.fromkeys(("MODEL_PATH", "TRAIN_FILES", "CHECKPOINT_DIR"), path)
    parsed = OverridesParser.create().parse_overrides(overrides(home, "qwen3_30b_a3b", **given_paths))
    assert [override.value() for override in parsed].count(str(path)) == 3


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MODEL_PATH": ""}, "set MODEL_PATH"),
        ({"MODEL_PATH": "/no/model"}, "there is no /no/model"),
        ({"TRAIN_FILES": "none.parquet"}, "prepare_gsm8k.py, or set TRAIN_FILES"),
        ({"CHECKPOINT_DIR": "/a/${b}"}, "Hydra would expand"),
        ({"DRY_RUN": "maybe"}, "DRY_RUN is maybe"),
        ({"GPU_MEMORY_GB": "80GB"}, "Give a number alone"),
        ({"CHECKPOINT_DIR": "hdfs://nn/ck"}, "trainer.default_hdfs_dir"),
        ({"ROLLOUT_FP8": "yes"}, "Set it to 0 or 1"),
        ({"PYTHON": "false"}, "lacks verl"),
    ],
)
def test_bad_input_stops_the_script(home, variables, message):
    done = script(home, "moonlight", **variables)
    assert (done.returncode, done.stdout) == (2, b"") and message in done.stderr.decode()


def test_a_false_dry_run_trains_and_a_quoted_tilde_is_the_home(home):
    given = settings_of(home, "moonlight", DRY_RUN="false", CHECKPOINT_DIR="~/ck")
    assert given("trainer.default_local_dir") == [f"{home}/ck"]


@pytest.mark.parametrize(("variables", "offloads"), [({}, True), ({"NNODES": 2}, None), ({"GPU_MEMORY_GB": 96}, None)])
def test_qwen3_has_its_optimizer_on_the_cpu_only_on_one_node_of_small_cards(home, variables, offloads):
    given = settings_of(home, "qwen3_30b_a3b", **{"GPU_MEMORY_GB": 80, **variables})
    assert given(f"{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload") == [offloads]


@pytest.mark.parametrize("recipe", MODELS)
def test_help_needs_no_model(home, recipe):
    done = script(home, recipe, "--help", MODEL_PATH="")
    assert done.returncode == 0 and all(word in done.stdout for word in (b"Hydra overrides", b"DRY_RUN", b"NNODES="))


def test_a_dry_run_prints_a_command_that_works_needs_no_data_and_exits_as_plan_does(home):
    variables = {"DRY_RUN": 1, "PYTHON": sys.executable, "TRAIN_FILES": "/it's, absent"}
    done = script(home, "moonlight", EP=3, **variables)
    assert done.returncode == 2 and b"does not divide the 64 experts" in done.stderr
    words = subprocess.check_output(["bash", "-c", b"printf '%s\\0' " + done.stdout]).decode().split("\0")[:-1]
    assert words[:3] == [sys.executable, "-m", "verl.trainer.main_ppo"]
    assert compose_job(CommandLine(None, words[3:]))[0].data.train_files == "/it's, absent"


@pytest.mark.stack
@pytest.mark.parametrize(
    ("recipe", "gb"),
    [
        ("deepseek_v3", 141),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("deepseek_v3", 80), ("deepseek_v3", 96), ("moonlight", 80), ("qwen3_30b_a3b", 80)]
        ),
    ],
)
def test_the_recipes_fit_their_cards(home, recipe, gb):
    done = script(home, recipe, DRY_RUN=1, PYTHON=sys.executable, GPU_MEMORY_GB=gb)
    print(done.stdout.decode().partition("\n\n")[2])
    assert done.returncode == 0, done.stderr
    assert b"Sync: direct. " in done.stdout and done.stdout.endswith(b"It fits.\n")
    held, wanted = (
        int(n.replace(",", "")) for n in re.search(r"hold (\S+) of .* wants (\S+)", done.stdout.decode()).groups()
    )
    assert held >= wanted
    if gb == 141:
        assert b"Each rank receives 79.9 GiB; with stock verl, 1,249.9 GiB" in done.stdout


@pytest.mark.stack
@pytest.mark.long
@pytest.mark.parametrize("recipe", MODELS)
def test_the_recipes_fit_80_gb_in_fp8(home, recipe):
    done = script(home, recipe, DRY_RUN=1, PYTHON=sys.executable, GPU_MEMORY_GB=80, ROLLOUT_FP8=1)
    print(text := done.stdout.decode().partition("\n\n")[2])
    assert done.returncode == 0, done.stderr
    assert "Sync: direct. " in text and text.endswith("It fits.\n")
    if recipe == "deepseek_v3":
        assert float(re.search(r"receives ([\d.]+) GiB", text)[1]) <= 0.53 * 79.9


@pytest.mark.stack
@pytest.mark.long
@pytest.mark.parametrize(
    ("gb", "layout", "nodes"),
    [
        (80, {"NNODES": 2, "EP": 1, "ROLLOUT_TP": 8}, ["trainer.nnodes=16"]),
        (40, {"NNODES": 512}, None),
    ],
    ids=["too few nodes", "nothing helps 4,096 small cards"],
)
def test_the_search_for_a_remedy_takes_under_5_s(home, tmp_path, gb, layout, nodes):
    job = overrides(home, "deepseek_v3", f"{OURS}.path=stream", GPU_MEMORY_GB=gb, **layout)  # it needs no trace
    with started("cpu", "harness.verl_config.VerlConfig", env={"HF_MODULES_CACHE": str(tmp_path)}) as remote:
        remedy, seconds = remote.call("timed_remedy", gb, job)
    print(f"{seconds:.1f} s: {remedy}")
    assert (remedy and [change for change in remedy if "nnodes" in change]) == nodes
    assert seconds < 5


def prepare(*arguments):
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, RECIPES / "prepare_gsm8k.py", *arguments], capture_output=True, env=env)


def test_gsm8k_from_local_files(tmp_path):
    rows = [{"question": "How many?", "answer": "A lot.\n#### 1,200"}]
    (tmp_path / "a, b.jsonl").write_text(json.dumps(rows[0]) + "\n\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(2 * rows), tmp_path / "test.parquet")
    inputs = ["--train", tmp_path / "a, b.jsonl", "--test", tmp_path / "test.parquet"]
    assert b"would overwrite the input" in prepare(*inputs, "--out", tmp_path).stderr
    assert prepare(*inputs, "--out", tmp_path / "out").returncode == 0
    train, test = (pyarrow.parquet.read_table(tmp_path / f"out/{s}.parquet").to_pylist() for s in ("train", "test"))
    assert (len(train), len(test)) == (1, 2)
    assert (train[0]["data_source"], train[0]["reward_model"]["ground_truth"]) == ("openai/gsm8k", "1200")
    assert train[0]["prompt"][0]["content"].startswith("How many?\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}\n\n{", b"line 3"),
        ("", b"has no rows"),
        ('{"question": " ", "answer": "#### 3"}', b'needs a "question"'),
        *(
            (json.dumps({"question": "?", "answer": end}), b"row 1")
            for end in ("3", "#### 72.", "#### $72", "#### 7 m")
        ),
    ],
)
def test_bad_gsm8k_writes_nothing(tmp_path, text, message):
    (tmp_path / "raw").write_text(text)
    done = prepare("--train", tmp_path / "raw", "--out", tmp_path / "out")
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "out").exists()
