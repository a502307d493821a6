"""SGLang's scheduler dies if it is told to sleep while it has a batch, and it still has one after its last response.

That moment is too short to aim at, so these tests use the middle of a response.
"""

import pytest
from harness.processes import RemoteError, started

from verl_sglang_fast.portable.environment import default_device

pytestmark = pytest.mark.stack

ENDLESS = 8000


@pytest.fixture(scope="module")
def actor(checkpoints):
    device, folder = default_device(), checkpoints("qwen3", max_position_embeddings=8192)[0]
    with started(device, "harness.server_actor.Actor", device, folder) as remote:
        yield remote


@pytest.mark.parametrize("keeps_weights", [False, True], ids=["all", "only the cache"])
def test_sleep_waits_for_a_busy_scheduler(actor, keeps_weights):
    assert actor.call("while_generating", "sleep", 200, keeps_weights) == "length"
    actor.call("wake", ["kv_cache"] if keeps_weights else ["kv_cache", "weights"])


def test_a_scheduler_that_stays_busy_is_an_error_and_survives(actor):
    with pytest.raises(RemoteError, match=r"still generating after 0\.001 s.*timeout_s"):
        actor.call("while_generating", "sleep", ENDLESS, False, 0.001)


def test_a_pause_ends_with_the_flush_that_only_an_idle_scheduler_does(actor):
    assert actor.call("while_generating", "abort_all_requests", ENDLESS) == "abort"
    assert actor.call("go_on") == 0


def test_a_pause_does_not_wait_for_sglangs_next_look(actor):
    seconds = []
    for _ in range(3):
        actor.call("while_generating", "abort_all_requests", ENDLESS)
        seconds.append(actor.call("seconds"))
        actor.call("go_on")
    print(seconds)
    assert min(seconds) < 0.9


def test_a_long_prefill_counts_as_progress_before_its_first_token(actor):
    assert 0 < actor.call("longest_silence", 6000) < 0.5
