"""`verl-sglang-fast doctor`."""

import json
import os
import re
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from harness import checkouts

from verl_sglang_fast.cli import main
from verl_sglang_fast.cli.doctor import checks, exchange, run
from verl_sglang_fast.cli.doctor.cluster import with_odd_versions
from verl_sglang_fast.cli.doctor.ipc import share_and_read
from verl_sglang_fast.cli.doctor.run import report
from verl_sglang_fast.cli.supervisor import scratch_folder, supervised
from verl_sglang_fast.portable.environment import portable_environment

DOCTOR = [sys.executable, "-m", "verl_sglang_fast", "doctor"]


@pytest.mark.stack
@pytest.mark.long
def test_every_node_of_a_cluster_is_checked(tmp_path):
    head, log = [sys.executable, str(Path(__file__).parents[1] / "harness/ray_head.py"), "two-nodes"], tmp_path / "log"
    with scratch_folder() as short:
        env = {**portable_environment("cpu"), "RAY_TMPDIR": short}
        with supervised([*head, *DOCTOR, "--address"], env, log, tmp_path) as process:
            assert process.wait() == 1, log.read_text()
    said = log.read_text()
    assert "ok      verl on all 2 nodes: 0.9.1 at /" in said, said
    assert "ok      versions on all 2 nodes: verl-sglang-fast" in said, said
    assert said.count("ok      plugin on 127.0.0.1") == said.count("failed  plugin on 127.0.0.1") == 1
    assert "Unset VERL_USE_EXTERNAL_PLUGINS" in said and "CUDA IPC on all 2 nodes" in said
    assert "ranks agree over gloo in" in said, said
    assert re.search(r"ok      exchange on all 2 nodes: over \w+, local [\d.,]+ GB/s a rank", said), said


@pytest.mark.stack
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_exchange_of_one_host_is_timed_and_a_rank_that_fails_is_shown(monkeypatch, device):
    monkeypatch.setattr(os, "environ", {**portable_environment(device[:4]), "TEST_SHARED_GPU": "0"})
    if device != "cpu":
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / "harness/shared_gpu")
    found = exchange.check_this_host([device] * 3)
    print(found)
    assert found.status == "ok" and re.search(r"local [\d.,]+ GB/s a rank \(peers: 2,", found.detail)
    found = exchange.check_this_host(["cuda:99"] * 2)
    assert found.status == "failed" and found.detail and found.remedy


@pytest.mark.gpu
def test_all_is_well_on_a_gpu():
    done = subprocess.run([*DOCTOR, "--json"], capture_output=True, text=True)
    print(done.stdout)
    statuses = {found["check"]: found["status"] for found in json.loads(done.stdout)["this machine"]}
    assert done.returncode == 0 and statuses["CUDA IPC"] == statuses["plugin"] == "ok"


def test_the_second_process_really_reads_the_first_ones_memory(monkeypatch):
    share_and_read([torch.device("cpu")])
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: None)
    with pytest.raises(RuntimeError, match="read other bytes"):
        share_and_read([torch.device("cpu")])


def findings(*command, cwd, **variables):
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, cwd=cwd, env=os.environ | variables)
    return done.returncode, {found.pop("check"): found for found in json.loads(done.stdout)["this machine"]}


@pytest.mark.parametrize("how", ["current directory", "PYTHONPATH"])
def test_a_checkout_over_the_installed_verl_is_the_one_that_is_checked(tmp_path, how):
    checkout = tmp_path / "my checkout"
    checkouts.write(checkout, "verl", "0.10.0.dev")
    place = {"cwd": checkout} if how == "current directory" else {"cwd": tmp_path, "PYTHONPATH": checkout.name}
    status, found = findings(Path(sys.executable).with_name("verl-sglang-fast"), "doctor", **place)
    assert status == 1 and found["verl"]["detail"] == f"0.10.0.dev at {checkout / 'verl'}"
    assert found["versions"]["status"] == "failed" and "verl 0.10.0.dev," in found["versions"]["detail"]
    assert (
        "every job needs verl.workers" in found["versions"]["remedy"] and str(checkout) in found["versions"]["remedy"]
    )
    assert "No module named 'verl.workers'" in found["plugin"]["detail"]  # the installed one has it


def test_a_py_executable_that_cannot_serve_gets_its_cause(tmp_path):
    venv.create(tmp_path / "bare env")
    status, found = findings(*DOCTOR, "--py-executable", "'bare env/bin/python' -u", cwd=tmp_path)
    assert status == 1 and list(found) == ["package"] and "Install verl-sglang-fast" in found["package"]["remedy"]
    status, found = findings(*DOCTOR, "--py-executable", "no-such-uv run", cwd=tmp_path)
    assert status == 1 and "no-such-uv: not found" in found["Python"]["detail"]


@pytest.mark.parametrize(
    ("variables", "warns"), [({}, True), ({"VERL_USE_UV": "0"}, False), ({"UV_RUN_RECURSION_DEPTH": "1"}, False)]
)
def test_checking_another_python_than_uvs_is_a_warning(tmp_path, monkeypatch, capsys, variables, warns):
    (tmp_path / "uv.lock").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(run, "check_node", lambda: [checks.versions()])
    assert main(["doctor"]) == 0
    assert ("warning uv: " in capsys.readouterr().out) == warns


def test_the_table_of_seams_is_printed_on_request(monkeypatch, capsys):
    monkeypatch.setattr(run, "check_node", list)
    assert main(["doctor", "--seams"]) == 0
    said = capsys.readouterr().out
    assert "ok      seam: sglang.srt.managers.scheduler_update_weights_mixin:_export_static_state (every job)" in said
    assert "BeginWeightUpdateReqInput is absent (only some releases)" in said and "warning" not in said


def test_too_little_shared_memory_gets_a_remedy(tmp_path, monkeypatch):
    assert checks.shared_memory(tmp_path).status == "ok"
    assert checks.shared_memory(tmp_path / "absent").status == "failed"
    docker = checks.shutil.disk_usage(tmp_path)._replace(free=64 << 20)
    monkeypatch.setattr(checks.shutil, "disk_usage", lambda folder: docker)
    found = checks.shared_memory(tmp_path)
    assert (found.status, found.detail[:8]) == ("failed", "0.06 GiB") and "--shm-size" in found.remedy


def test_a_node_with_other_versions_is_named():
    nodes = {
        name: [checks.Finding(checks.VERSIONS, "ok", f"ray {n}")] for name, n in zip("abc", (1, 2, 1), strict=True)
    }
    assert "failed  same versions on b: most nodes have ray 1" in report(with_odd_versions(nodes))


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "http://127.0.0.1:{}", "127.0.0.1"])
def test_a_bad_address_is_refused_at_once(capsys, form):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert main(["doctor", "--address", form.format(unheard.getsockname()[1])]) == 2
    assert "Give the head's HOST:PORT" in capsys.readouterr().err
