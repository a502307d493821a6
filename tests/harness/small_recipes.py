"""The command of a recipe, shrunk only through its variables and arguments."""

import json
import subprocess
import sys

from harness.jobs import ACTOR, OURS, RECIPES, ROLLOUT
from verl_sglang_fast.cli.demo import job

ONE_RANK = {"GPUS_PER_NODE": 1, "PP": 1, "ROLLOUT_TP": 1}


def write_data(folder):
    rows = [{"question": f"What is {n} + 1?", "answer": f"Count on.\n#### {n + 1}"} for n in range(32)]
    (folder / "raw.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = ["--train", folder / "raw.jsonl", "--test", folder / "raw.jsonl", "--out", folder]
    subprocess.run([sys.executable, RECIPES / "prepare_gsm8k.py", *given], check=True)


def recipe(name, home, device, steps, *arguments, **sizes):
    variables = {
        "PYTHON": sys.executable,
        "MODEL_PATH": home / "model",
        "TRAIN_FILES": home / "train.parquet",
        "VAL_FILES": home / "test.parquet",
        "CHECKPOINT_DIR": home / "checkpoints",
        **{"NNODES": 1, "TP": 1, "EP": 1, "ETP": 1, "MICRO_BATCH": 16, **sizes},
    }
    return [
        *("env", *(f"{key}={value}" for key, value in variables.items()), str(RECIPES / f"{name}_grpo.sh")),
        *job.shrinking(device, steps),
        *("data.max_prompt_length=128", f"{ACTOR}.optim.lr=1e-4", f"{OURS}.sleep=drop"),
        *(f"{ROLLOUT}.n=2", *arguments),
    ]
