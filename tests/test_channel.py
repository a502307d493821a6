"""The socket between a trainer rank and its engine rank."""

from contextlib import closing

import pytest

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.receiver.receiver import pick_endpoint
from verl_sglang_fast.transport.channel import Channel, Listener
from verl_sglang_fast.transport.messages import Done, Endpoint, Failure, Hello, Ticket


@pytest.fixture
def listener():
    with closing(Listener()) as listener:
        yield listener


def greet(listener, token):
    channel = Channel.connect(listener.address, 5)
    channel.send(Hello(token, "cpu"))
    return closing(channel)


def test_only_the_holder_of_the_token_is_accepted(listener):
    with greet(listener, "a guess") as stranger, greet(listener, listener.token) as engine:
        trainer, _ = listener.accept(5)
        trainer.send(Done())
        trainer.close()
        assert engine.receive() == Done()
        with pytest.raises(SyncError, match="went away"):
            stranger.receive()


def test_silence_ends_in_an_error(listener):
    with pytest.raises(SyncError, match=r"did not connect within 0\.01 s"):
        listener.accept(0.01)
    with greet(listener, listener.token), closing(listener.accept(0.05)[0]) as trainer:  # noqa: SIM117
        with pytest.raises(SyncError, match=r"the engine was silent for 0\.05 s"):
            trainer.receive()


def test_a_peer_that_failed_and_left_is_quoted(listener):
    with greet(listener, listener.token) as engine:
        trainer, _ = listener.accept(5)
        engine.send(Failure("out of memory"))
    with closing(trainer), pytest.raises(SyncError, match="the engine failed: out of memory"):
        trainer.send(Done())


def test_ranks_pair_by_host_and_gpu_whatever_their_order():
    places = [("a", "GPU-2"), ("a", "GPU-3"), ("b", "GPU-2"), ("c", "cpu"), ("c", "cpu")]
    endpoints = [Endpoint(str(number), "", *place) for number, place in enumerate(places)]
    assert [pick_endpoint(Ticket(4, endpoints, 1), *place).address for place in places] == ["0", "1", "2", "4", "4"]
