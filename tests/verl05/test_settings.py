"""Settings, versions and the budget under verl 0.5.0's real config."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import checkouts
from harness.processes import RemoteError

from verl05.cluster import in_a_worker_process
from verl05.jobs import FAST, OURS, ROLLOUT, SGLANG
from verl_sglang_fast.versions import imported_version

pytestmark = pytest.mark.stack

OLDEST = imported_version("sglang") == "0.4.6.post5"


@pytest.fixture(scope="module")
def verl():
    with in_a_worker_process("verl05.probe.Probe") as remote:
        yield remote


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"{OURS}.bucket=1"], "Did you mean bucket_mb"),
        ([f"{ROLLOUT}.gpu_memory_utilization=most"], "Use a fraction above 0"),
        ([f"{ROLLOUT}.mode=async", f"{ROLLOUT}.free_cache_engine=False"], "would never sync"),
        ([f"{SGLANG}.page_sise=1"], "Did you mean page_size"),
        ([f"{SGLANG}.tp_size=2"], "verl sets it"),
        ([f"{SGLANG}.enable_ep_moe=True"], "load_format=auto"),
        ([f"{SGLANG}_fast.page_size=1"], "verl ignores"),
        ([f"{SGLANG}.quantization=fp8", f"{SGLANG}.enable_dp_attention=True"], "2 settings need a change"),
        ([f"{SGLANG}.n_share_experts_fusion=1"], "clones that expert" if OLDEST else "not an argument of this SGLang"),
        *[([f"{SGLANG}.disable_shared_experts_fusion=False"], "needs SGLang 0.4.8.post1")] * OLDEST,
    ],
)
def test_bad_settings_stop_the_worker_before_it_loads_a_model(verl, settings, message):
    with pytest.raises(RemoteError, match=f"ConfigError: (?s:.*){message}"):
        verl.call("build_model", "megatron", [*FAST, *settings])


def test_the_sharding_manager_keeps_its_import_path(verl):
    assert verl.call("public_manager") == ["FastMegatronSGLangShardingManager", "MegatronSGLangShardingManager"]


def test_fsdp_is_refused(verl):
    with pytest.raises(RemoteError, match="needs the Megatron trainer"):
        verl.call("build_model", "fsdp", FAST)


def test_async_servers_are_verls_own(verl):
    assert (
        verl.call("async_servers", "sglang_fast") == verl.call("async_servers", "sglang") == ["AsyncSGLangServer"] * 2
    )
    with pytest.raises(RemoteError, match="NotImplementedError"):
        verl.call("async_servers", "another")


def test_the_budget_follows_this_sglangs_order_of_waking(verl, tmp_path):
    """DeepSeek-V3 at TP16, with the figures that SGLang 0.5.12's model gives too."""
    weights_gib, token_bytes, parts = verl.call("budget", tmp_path)
    assert (round(weights_gib), token_bytes) == (80, 70272)
    assert ("KV cache" in parts["sync"]) == OLDEST
    assert parts["sync"]["trainer tensors"] == 0  # stock would bring the parameters and their gradients back


@pytest.mark.parametrize(
    ("nodes", "parameters"), [(1, 1 << 30), (2, 19 << 30)], ids=["not FP8", "not the optimizer on the CPU"]
)
def test_a_remedy_has_no_setting_that_this_verl_lacks(verl, tmp_path, nodes, parameters):
    remedy = " ".join(verl.call("remedy", tmp_path, nodes, parameters))
    assert "trainer.nnodes=" in remedy and "quantization" not in remedy and "optimizer_config" not in remedy


@pytest.mark.parametrize("version", ["0.4.1", "0.5.0.dev", "0.6.1", "0.7.0", "0.8.0"])
def test_an_unsupported_verl_gets_one_message(tmp_path, version):
    checkouts.write(tmp_path, "verl", version)
    command = [sys.executable, "-c", "import verl, verl_sglang_fast"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.stderr.count("Error") == 2  # the line that raises it, and the message
    assert done.stderr.splitlines()[-1].startswith(
        "ImportError: verl-sglang-fast works with verl 0.5.0 and sglang 0.4.6.post5 or 0.4.8.post1, "
        f"and with verl 0.9.0 or later and sglang 0.5.12 or later, "
        f"but Python imports verl {version} at {tmp_path / 'verl'}."
    )


def test_every_seam_is_there():
    from verl_sglang_fast.glue.verl.stack import V05, check_stack

    assert not any("Turned off" in warning for warning in check_stack(V05))


def test_other_sglangs_and_the_commands_that_need_verl_09(tmp_path, monkeypatch, capsys):
    from verl_sglang_fast.cli import main
    from verl_sglang_fast.errors import ConfigError
    from verl_sglang_fast.glue.verl.stack import V05, check_stack

    assert (
        main(["plan"]) == 2 and "needs verl 0.9.0 or later, and Python imports verl 0.5.0 at" in capsys.readouterr().err
    )
    for sglang in ("0.4.6.post4", "0.4.9", "0.5.12"):
        checkouts.put_first(monkeypatch, tmp_path / sglang, {"sglang": sglang})
        with pytest.raises(ConfigError, match=f"but Python imports sglang {sglang} at"):
            check_stack(V05)


def test_the_cuda_bindings_may_have_their_old_name_or_be_absent(monkeypatch):
    from verl_sglang_fast.errors import ConfigError
    from verl_sglang_fast.transport.ipc import cuda_driver

    with pytest.raises(ConfigError, match="Install the cuda-python"):
        cuda_driver()
    monkeypatch.setitem(sys.modules, "cuda.cuda", old := SimpleNamespace())
    assert cuda_driver() is old
