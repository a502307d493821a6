"""A whole server of an SGLang that wraps each update in a session. test_releases.py runs this on such releases."""

import pytest
from harness.processes import RemoteError, started

from verl_sglang_fast.glue.sglang import seams
from verl_sglang_fast.portable.environment import default_device
from verl_sglang_fast.portable.tiny_models import REAL_MLA_HEADS

pytestmark = [pytest.mark.stack, pytest.mark.skipif(not seams.UPDATE_SESSIONS.exists, reason="it has no sessions")]


@pytest.fixture(scope="module")
def folders(checkpoints):
    return checkpoints("deepseek-v3", q_lora_rank=128, num_hidden_layers=2, **REAL_MLA_HEADS)


@pytest.fixture
def server(folders, tmp_path):
    device = default_device()
    with started(device, "harness.bare_server.BareServer", device, folders[0], tmp_path, {}) as remote:
        yield remote


def test_both_paths_leave_what_one_load_leaves_and_generation_uses_it(server, folders):
    assert server.call("inside", "is_the_noted_target") == [True]
    for path in ("direct", "stream"):
        server.call("use", path, 1)
        answers = []
        for folder in (*folders, folders[0]):
            server.call("train", folder)
            assert server.call("sync", True).path == path
            answers.append(server.call("logprobs"))
            synced = server.call("inside", "digests")
            server.call("inside", "load_in_one_call", str(folder / "model.safetensors"))
            assert server.call("inside", "digests") == synced
        assert answers[1] != answers[0] == answers[2]

    server.call("use", "direct", 1)
    server.call("inside", "bypass_end_of_update_hook")
    with pytest.raises(RemoteError, match="ended an update without passing our hook"):
        server.call("sync", False)


def test_a_step_at_the_end_of_a_session_that_changes_weights_is_an_error(server):
    server.call("use", "direct", 1)
    server.call("inside", "rearrange_after_updates")
    with pytest.raises(RemoteError, match=r"changes model.layers.0.mlp.down_proj.weight when an update ends"):
        server.call("sync", False)
    assert server.call("inside", "refuses_to_run") == [True]  # which also needs the session to have been closed
