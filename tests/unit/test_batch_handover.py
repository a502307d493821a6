"""The driver's work between the last response and training."""

from types import SimpleNamespace

import pytest

from verl_sglang_fast.integrations.verl.v09.batch_handover import poll_often


@pytest.mark.parametrize(("poll_s", "interval"), [(0.001, 0.01), (0.1, 0.2), (5, 2.0)])
def test_the_wait_between_polls_follows_their_cost(monkeypatch, poll_s, interval):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[-1])
    buffer = SimpleNamespace(poll_interval=2.0, _sync_metadata_from_transfer_queue=lambda: clock.append(poll_s))
    poll_often(buffer)
    buffer._sync_metadata_from_transfer_queue()
    assert buffer.poll_interval == interval
