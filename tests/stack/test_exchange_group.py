"""The exchange connects only ranks that have bytes for each other, local ones apart, and never waits for ever."""

import random
import time
from contextlib import ExitStack, contextmanager

import pytest
from harness.processes import Remote, RemoteError, call_all

from verl_sglang_fast.memory import estimates
from verl_sglang_fast.memory.job import Peers
from verl_sglang_fast.transport.exchange_group import LOCAL, REMOTE
from verl_sglang_fast.transport.nccl_memory import CHANNEL_BYTES

pytestmark = pytest.mark.stack

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ONE_HOST, TWO_HOSTS = "aaaa", "aabb"
ALL_PAIRS = [[1000] * 4] * 4


@contextmanager
def started_ranks(device, folder, count=4):
    with ExitStack() as stack:
        ranks = []
        for rank in range(count):
            env = {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
            ranks.append(Remote(device, "harness.exchange_rank.ExchangeRank", device, rank, count, folder, env=env))
            stack.callback(ranks[-1].stop)
        for remote in ranks:
            remote.result()
        yield ranks


@pytest.fixture(scope="module", params=DEVICES)
def ranks(request, tmp_path_factory):
    with started_ranks(request.param, tmp_path_factory.mktemp("ranks")) as found:
        yield found


@pytest.mark.parametrize("seed", range(4))
def test_any_traffic_arrives_over_just_the_connections_that_it_needs(ranks, seed):
    draw = random.Random(seed)
    hosts = draw.choices("abc", k=4)
    matrix = [[draw.choice([0, 0, 1, 4097, 300_000]) for _ in range(4)] for _ in range(4)]
    call_all(ranks, "connect", matrix, hosts)
    assert call_all(ranks, "exchange", matrix) == [True] * 4
    one_round = [[draw.choice([0, nbytes]) for nbytes in row] for row in matrix]
    assert call_all(ranks, "exchange", one_round) == [True] * 4
    for rank, found in enumerate(call_all(ranks, "connections")):
        peers = [other for other in range(4) if other != rank and matrix[rank][other] + matrix[other][rank]]
        assert found == (len({hosts[other] == hosts[rank] for other in peers}), len(peers))


@pytest.mark.parametrize("seed", range(3))
def test_beside_an_engines_passes_any_traffic_arrives_through_the_hosts(ranks, seed):
    draw = random.Random(seed)
    matrix = [[draw.choice([0, 1, 70_000, 300_001]) for _ in range(4)] for _ in range(4)]
    speeds, *_ = call_all(ranks, "connect", matrix, draw.choices("ab", k=4))
    assert call_all(ranks, "connect_hosts") == [set(speeds)] * 4
    for beside_passes in (True, False):
        assert call_all(ranks, "exchange", matrix, beside_passes) == [True] * 4
        used = set().union(*call_all(ranks, "kinds_of_communicator"))
        assert used == {"HostCommunicator"} if beside_passes else "HostCommunicator" not in used


@pytest.mark.parametrize("limits", [(0, 1e9), (1e9, 0)], ids=["quick links", "slow hosts"])
def test_the_hosts_are_passed_over_where_they_would_cost_the_trainer_more_than_they_save(ranks, limits):
    call_all(ranks, "connect", ALL_PAIRS, TWO_HOSTS)
    assert call_all(ranks, "connect_hosts", *limits) == [set()] * 4
    assert call_all(ranks, "exchange", ALL_PAIRS, True) == [True] * 4
    assert "HostCommunicator" not in ranks[0].call("kinds_of_communicator")


def test_local_peers_get_the_channels_that_fit_however_many_hosts_there_are(ranks):
    for hosts, channels in ((ONE_HOST, 4), (TWO_HOSTS, 16)):
        speeds, *others = call_all(ranks, "connect", ALL_PAIRS, hosts, 20 * CHANNEL_BYTES)
        assert others == [speeds] * 3 and all(speed.gb_per_s > 0 for speed in speeds.values())
        assert (speeds[LOCAL].peers, speeds[LOCAL].channels) == (hosts.count("a") - 1, channels)
        assert (REMOTE in speeds) == (hosts == TWO_HOSTS)


@pytest.mark.gpu
def test_nccl_takes_our_channels_and_no_memory_after_connecting_and_gives_it_back(tmp_path):
    """It reads the card's free memory, so nothing else may use the card meanwhile."""
    with started_ranks("cuda", tmp_path) as ranks:
        chain = [[1000 * (other == rank + 1) for other in range(4)] for rank in range(4)]
        before = call_all(ranks, "free_bytes") and ranks[0].call("free_bytes")
        call_all(ranks, "connect", chain, ONE_HOST, 16 * CHANNEL_BYTES)
        assert call_all(ranks, "said", r"Max CTAs set to (\d+)") == [["16"]] * 4
        connected = {pair for said in call_all(ranks, "said", r"(\d)\[\w+\] -> (\d)\[\w+\]") for pair in said}
        assert connected == {("0", "1"), ("1", "2"), ("2", "3")}

        call_all(ranks, "connect", ALL_PAIRS, TWO_HOSTS, 8 * CHANNEL_BYTES)
        assert call_all(ranks, "said", r"Max CTAs set to (\d+)") == [["8", "8"]] * 4
        opened, connected_free = call_all(ranks, "allocated"), ranks[0].call("free_bytes")
        assert call_all(ranks, "exchange", [[32 << 20] * 4] * 4) == [True] * 4
        assert call_all(ranks, "allocated") == opened and min(opened) > 0
        call_all(ranks, "close")
        after = call_all(ranks, "free_bytes") and ranks[0].call("free_bytes")
        print(f"\nA rank took {(before - connected_free) >> 22} MiB, and gave back {(after - connected_free) >> 22}")
        assert 0 < after - connected_free <= 4 * estimates.exchange(Peers(1, 2), 8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", ["hang_in_connecting", "hang_in_the_first_transfer"])
def test_links_that_hang_from_the_start_meet_the_deadline(tmp_path, device, fault):
    with started_ranks(device, tmp_path, 2) as ranks:
        call_all(ranks, fault, 1)
        started = time.monotonic()
        for remote in ranks:
            remote.start("connect", [[8, 8], [8, 8]], "aa", 1 << 30, 4)
        for remote in ranks:
            with pytest.raises(RemoteError, match=r"SyncError: rank \d: .*(did not connect within 6 s|[Tt]ime)"):
                remote.result()
        assert time.monotonic() - started < 20


@pytest.mark.parametrize("device", DEVICES)
def test_a_round_that_a_peer_never_joins_meets_the_deadline(tmp_path, device):
    with started_ranks(device, tmp_path, 2) as ranks:
        call_all(ranks, "connect", [[8, 8], [8, 8]], "aa", 1 << 30, 6)
        ranks[0].start("exchange", [[8, 8], [8, 8]])
        with pytest.raises(RemoteError, match=r"Timed out|within the time that timeout_s allows"):
            ranks[0].result(30)
