"""The recipe scripts, against verl 0.5.0's real config."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import checkouts
from omegaconf import OmegaConf

from verl05.jobs import MEGATRON, ROLLOUT, compose

RECIPES = Path(__file__).parents[2] / "recipes"


def script(folder, recipe, *arguments, **variables):
    """Unless PYTHON is given, the `python` that it runs only prints its arguments."""
    (folder / "python").write_text('#!/bin/sh\n[ "$1" = -c ] && exec "$REAL" "$@"\nprintf \'%s\\0\' "$@"\n')
    (folder / "python").chmod(0o755)
    env = {"PYTHON": folder / "python", "REAL": sys.executable, "HOME": folder, "PATH": os.environ["PATH"]}
    env |= {**dict.fromkeys(("MODEL_PATH", "TRAIN_FILES", "VAL_FILES"), folder), **variables}
    env = {name: str(value) for name, value in env.items()}
    return subprocess.run(
        [RECIPES / f"{recipe}_grpo.sh", *arguments], env=env, cwd=folder, capture_output=True, text=True
    )


@pytest.mark.parametrize("shards", ["", "/shards"])
@pytest.mark.parametrize("recipe", ["deepseek_v3", "moonlight", "qwen3_30b_a3b"])
def test_each_recipe_composes(tmp_path, recipe, shards):
    _, module, name, *overrides = script(tmp_path, recipe, DIST_CKPT_PATH=shards).stdout.split("\0")[:-1]
    assert (module, name) == ("verl.trainer.main_ppo", "--config-name=ppo_megatron_trainer")
    job = compose(overrides)
    OmegaConf.resolve(job)
    actor, ref, model = (
        OmegaConf.select(job, f"actor_rollout_ref.{key}") for key in ("actor.megatron", "ref.megatron", "model")
    )
    assert (OmegaConf.select(job, f"{ROLLOUT}.name"), model.external_lib) == ("sglang_fast", "verl_sglang_fast")
    assert [key for key in ref if ref[key] != actor[key]] == ["use_distributed_optimizer"]
    assert actor.use_mbridge != actor.use_dist_checkpointing == bool(shards)
    assert job.data.trust_remote_code == model.trust_remote_code == (recipe == "moonlight")
    added = [override[1:] for override in overrides if override.startswith("+")]  # Hydra does not check these
    read_by_verl = f"{MEGATRON}.override_transformer_config.", "actor_rollout_ref.model.override_config.model_config."
    assert all(key.startswith(read_by_verl) for key in added)


def test_an_unsupported_verl_stops_a_recipe(tmp_path):
    checkouts.write(tmp_path, "verl", "0.7.0")
    done = script(tmp_path, "moonlight", PYTHONPATH=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "works with verl 0.5.0" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["trainer.no_such_setting=1"], 2)])
def test_a_dry_run_has_verl_check_the_settings_and_says_what_is_not_checked(tmp_path, arguments, status):
    done = script(tmp_path, "moonlight", *arguments, DRY_RUN=1, PYTHON=sys.executable)
    assert done.returncode == status, done.stderr
    assert ("Memory is not checked" in done.stdout) == (status == 0)
