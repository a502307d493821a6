"""`verl-sglang-fast doctor`."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from verl_sglang_fast import versions
from verl_sglang_fast.cli import main
from verl_sglang_fast.doctor import checks
from verl_sglang_fast.doctor.cluster import with_odd_versions
from verl_sglang_fast.doctor.ipc import lend_and_read
from verl_sglang_fast.doctor.run import report
from verl_sglang_fast.portable.environment import portable_environment
from verl_sglang_fast.portable.supervisor import scratch_folder, supervised

DOCTOR = [sys.executable, "-m", "verl_sglang_fast", "doctor"]


@pytest.mark.stack
def test_every_node_of_a_cluster_is_checked(tmp_path):
    head, log = [sys.executable, str(Path(__file__).parent / "harness/ray_head.py"), "two-nodes"], tmp_path / "log"
    with scratch_folder() as short:
        env = {**portable_environment("cpu"), "RAY_TMPDIR": short}
        with supervised([*head, *DOCTOR, "--address"], env, log, tmp_path) as process:
            assert process.wait() == 1, log.read_text()
    said = log.read_text()
    assert "ok      versions on all 2 nodes: verl-sglang-fast" in said, said
    assert said.count("ok      plugin on 127.0.0.1") == said.count("failed  plugin on 127.0.0.1") == 1
    assert "Unset VERL_USE_EXTERNAL_PLUGINS" in said and "CUDA IPC on all 2 nodes" in said


@pytest.mark.gpu
def test_all_is_well_on_a_gpu():
    done = subprocess.run([*DOCTOR, "--json"], capture_output=True, text=True)
    print(done.stdout)
    statuses = {found["check"]: found["status"] for found in json.loads(done.stdout)["this machine"]}
    assert done.returncode == 0 and statuses["CUDA IPC"] == statuses["plugin"] == "ok"


def test_the_second_process_really_reads_the_first_ones_memory(monkeypatch):
    lend_and_read([torch.device("cpu")])
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: None)
    with pytest.raises(RuntimeError, match="read other bytes"):
        lend_and_read([torch.device("cpu")])


def test_wrong_versions_get_a_remedy(monkeypatch):
    assert checks.versions().status == "ok"
    monkeypatch.setattr(versions, "_installed", {"verl": "0.7.0", "sglang": "0.5.12"}.get)
    found = checks.versions()
    assert found.status == "failed" and "0.9.1" in found.remedy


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
