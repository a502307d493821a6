"""The driver's wait for a batch, in a loop like verl's and by a clock of the test's own."""

from types import SimpleNamespace

import pytest

from verl_sglang_fast.glue.verl09.fixes.batch_handover import poll_often


def wait_for_a_batch(monkeypatch, complete_at, look_s):
    """Gives how late the batch is noticed, and the share of the time that the queue spends on our looks."""
    clock = SimpleNamespace(now=0.0, looking=0.0)

    def look():
        clock.now += look_s
        clock.looking += look_s

    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    buffer = SimpleNamespace(poll_interval=2.0, _sync_metadata_from_transfer_queue=look)
    poll_often(buffer)
    buffer._sync_metadata_from_transfer_queue()
    while clock.now < complete_at:
        clock.now += buffer.poll_interval
        buffer._sync_metadata_from_transfer_queue()
    return clock.now - complete_at, clock.looking / clock.now


@pytest.mark.parametrize("complete_at", [0.3, 4.1, 60.7])
def test_a_small_batch_is_noticed_within_a_fiftieth_of_a_second(monkeypatch, complete_at):
    assert wait_for_a_batch(monkeypatch, complete_at, look_s=0.001)[0] < 0.02


@pytest.mark.parametrize("look_s", [0.001, 0.02, 0.5])
def test_the_queue_keeps_most_of_its_time_for_the_responses(monkeypatch, look_s):
    assert wait_for_a_batch(monkeypatch, 60, look_s)[1] < 0.4


def test_a_huge_batch_is_noticed_no_later_than_by_verl(monkeypatch):
    assert wait_for_a_batch(monkeypatch, 5.1, look_s=5)[0] < 2 + 5
