"""docs/first-job.md, block by block. Only the settings of the portable stack are added."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness.jobs import MEGATRON, ROLLOUT

from verl_sglang_fast.cli.demo import job
from verl_sglang_fast.cli.demo.run import follow
from verl_sglang_fast.portable import cpu_matmul
from verl_sglang_fast.portable.environment import MEGATRON_WITHOUT_FUSIONS, default_device, sglang_arguments

pytestmark = [pytest.mark.stack, pytest.mark.long]

PAGE = Path(__file__).parents[2] / "docs/first-job.md"


def test_the_page_ends_with_a_model_that_has_learnt_the_task(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    *preparing, training, using = re.findall(r"```bash\n(.*?)```", PAGE.read_text(), re.DOTALL)

    def run(block):
        done = subprocess.run(["bash", "-ec", block], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert [run(block) for block in preparing][-1].endswith("It fits.\n")
    device = default_device()
    portable = [
        *job.own_ray(1),
        *(f"++{MEGATRON}.override_transformer_config.{name}=False" for name in MEGATRON_WITHOUT_FUSIONS),
        *(f"+{ROLLOUT}.engine_kwargs.sglang.{name}={value}" for name, value in sglang_arguments(device).items()),
        *(f"trainer.device={device}", "trainer.logger=[console,file]", f"{ROLLOUT}.enforce_eager=True"),
        *("data.dataloader_num_workers=0", "reward.num_workers=1", f"{ROLLOUT}.agent.num_workers=1"),
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    command = f"cd {shlex.quote(str(tmp_path))}; {training.strip()} {shlex.join(portable)}"
    steps = follow(["bash", "-ec", command], device, tmp_path / "log", variables={cpu_matmul.SWITCH: "1"})
    rewards = [step["critic/score/mean"] for step in steps]
    answer = run(using)
    print(rewards, answer)
    assert len(rewards) == 4 and rewards[-1] > rewards[0] + 0.1
    assert "cold" in answer.lower()
