"""The commands of docs/install.md, on a checkout that is not installed and that starts Ray's workers through uv."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from harness import uv_project
from harness.uv_project import ROOT, UV_RUN

from verl_sglang_fast.cli.demo import job, task
from verl_sglang_fast.cli.demo.run import AGREEMENT, follow
from verl_sglang_fast.cli.supervisor import scratch_folder, supervised
from verl_sglang_fast.portable.environment import portable_environment
from verl_sglang_fast.portable.tiny_models import make_checkpoint

pytestmark = [pytest.mark.stack, pytest.mark.long]

INSTALL, DOCTOR, LAUNCH, SUBMIT = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
SCRIPT = re.search(r"examples/\S+", LAUNCH)[0]
STEPS = 2


@pytest.fixture
def settings(tmp_path):
    """The demo's job, on a cluster that is already running."""
    files = [f"data.{part}_files={tmp_path}/prompts.parquet" for part in ("train", "val")]
    demos = [setting for setting in job.overrides("sglang", "cpu", STEPS) if setting not in job.own_ray(1)]
    return [*demos, *files, f"actor_rollout_ref.model.path={tmp_path}/model"]


def in_a_checkout(tmp_path, settings, ray_mode, *commands, path=None):
    """A command that starts Ray in a new checkout, and runs `commands` there."""
    checkout, clone = uv_project.make(tmp_path, SCRIPT, settings)
    script = "\n".join(commands).replace("/path/to/verl-sglang-fast", shlex.quote(str(clone)))
    variables = [f"{name}={value}" for name, value in uv_project.variables(tmp_path).items()]
    if path:
        variables.append(f"PYTHONPATH={portable_environment('cpu')['PYTHONPATH']}:{path}")
    head = [sys.executable, str(Path(uv_project.__file__).with_name("ray_head.py")), ray_mode, "1"]
    return ["env", "-C", str(checkout), "-u", "VIRTUAL_ENV", *variables, *head, "bash", "-ec", script]


def test_workers_lack_the_package_until_it_is_installed_as_the_page_says(tmp_path, settings):
    ours = shlex.quote(sys.executable)
    unlocked = "uv run --project ../other --frozen"
    (tmp_path / "other").mkdir()
    (tmp_path / "other/pyproject.toml").write_text('[project]\nname = "other"\nversion = "1"\n')
    launch = shlex.join([*settings, "actor_rollout_ref.rollout.name=sglang_fast"])
    command = in_a_checkout(
        tmp_path,
        settings,
        "beside",
        f"{ours} -m verl_sglang_fast doctor --address auto --py-executable '{unlocked}' >../broken || true",
        f"{ours} -m verl_sglang_fast doctor --address auto --py-executable '{UV_RUN}' >../before || true",
        f"{ours} -m verl.trainer.main_ppo {launch} ray_kwargs.ray_init.runtime_env.py_executable='{UV_RUN}' "
        "2>../job || true",
        INSTALL,
        UV_RUN.replace("uv run", "uv sync"),
        f"{{ {DOCTOR} }} >../after",
    )
    log, checkout = tmp_path / "log", tmp_path / "checkout"
    with scratch_folder() as short:
        env = {**portable_environment("cpu"), "RAY_TMPDIR": short}
        with supervised(command, env, log, tmp_path) as process:
            status = process.wait()
    broken, before, refusal, after = ((tmp_path / name).read_text() for name in ("broken", "before", "job", "after"))
    assert status == 0, log.read_text() + after
    assert re.match("failed  Python: .*lockfile", broken), broken
    assert before.startswith("failed  package"), before
    assert f"ConfigError: The driver has verl-sglang-fast, but Ray's workers do not: {checkout}/.venv/" in refusal
    assert re.search(rf"ok      Python: \S+ at {re.escape(str(checkout))}/\.venv/", after), after
    assert f"ok      verl: 0.9.1 at {checkout}/verl\n" in after
    assert "ok      versions" in after and "ok      plugin" in after


@pytest.mark.parametrize("how", ["in place", "as working_dir"])
def test_a_job_trains(tmp_path, settings, how):
    make_checkpoint(tmp_path / "model", "qwen3")
    task.write_prompts(tmp_path / "prompts.parquet", 64)
    if how == "in place":
        # The CPU's stand-ins start before Ray has set a worker's path. This gives them our code, and no entry point.
        (tmp_path / "code").mkdir()
        (tmp_path / "code/verl_sglang_fast").symlink_to(ROOT / "verl_sglang_fast")
        command = in_a_checkout(tmp_path, settings, "beside", INSTALL, LAUNCH, path=tmp_path / "code")
    else:
        command = in_a_checkout(tmp_path, settings, "dashboard", INSTALL, SUBMIT.replace("HEAD:8265", "$DASHBOARD"))
    steps = follow(command, "cpu", tmp_path / "log")
    assert [step["sglang_fast/path"] for step in steps] == [2] * STEPS
    assert min(step[AGREEMENT] for step in steps) > 0.97
    said = (tmp_path / "log").read_text()
    assert "sglang_fast is tested with" not in said and "verl never reads" not in said
    assert (tmp_path / "checkout/.venv").exists() == (how == "in place")  # or else Ray's copy built its own
