"""Fetching from an offloaded trainer's host copy, against the kernel alone."""

from contextlib import closing

import numpy as np
import pytest
import torch
from harness.strategies import views
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import make_table
from verl_sglang_fast.layout.moves import make_move, row_major
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.transport.host_fetch import STAGING_BUFFERS, HostFetch, HostLayout, Run, split_table

CPU = torch.device("cpu")
DEVICES = [CPU, pytest.param(torch.device("cuda:0"), marks=pytest.mark.gpu)]
PLAIN = ("float32",) * 3


def layout_of(sources):
    storages = [source.untyped_storage().data_ptr() for source in sources]
    return HostLayout.of(np.array([source.data_ptr() for source in sources]), np.array(storages))


def packing(picked, dtypes=PLAIN):
    """A table that lays these (source number, source, view of it) end to end."""
    copies, at = [], 0
    for number, source, view in picked:
        dims = zip(view.shape, row_major(tuple(view.shape)), view.stride(), strict=True)
        copies.append(Copy(0, number, make_move(at, view.storage_offset() - source.storage_offset(), dims), dtypes))
        at += view.numel()
    return make_table(copies)


def fetched(fetch, sources, inbox):
    """The inbox after each round."""
    staging = [torch.empty(fetch.staging_bytes, dtype=torch.uint8, device=inbox.device) for _ in range(STAGING_BUFFERS)]
    with closing(
        fetch.rounds(PointerTable.of(sources, inbox.device), PointerTable.of([inbox], inbox.device), staging)
    ) as rounds:
        return [inbox.clone() for _ in rounds]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@settings(max_examples=60)
@given(data=st.data())
def test_any_rounds_arrive_also_after_the_sources_have_moved(device, data):
    def sources():
        first, second = (torch.randn(size, pin_memory=device.type == "cuda") for size in (481, 240))
        return [*first[1:].split(240), second]

    planned, moved = sources(), sources()
    wire = data.draw(st.sampled_from(["float32", "bfloat16"]))
    rounds = []
    for _ in range(data.draw(st.integers(1, 5))):
        numbers = data.draw(st.lists(st.integers(0, 2), max_size=4))
        rounds.append([(n, planned[n], data.draw(st.just(planned[n]) | views(planned[n]))) for n in numbers])
    room = data.draw(st.integers(0, 4000))
    fetch = HostFetch([packing(some, ("float32", wire, wire)) for some in rounds], layout_of(planned), room, device)
    assert fetch.staging_bytes <= room and fetch.layout.matches(layout_of(moved))

    inboxes = fetched(fetch, moved, torch.zeros(960, dtype=getattr(torch, wire), device=device))
    for inbox, picked in zip(inboxes, rounds, strict=True):
        parts = [
            moved[n].as_strided(view.shape, view.stride(), view.storage_offset()).flatten() for n, _, view in picked
        ]
        expected = torch.cat([torch.empty(0), *parts]).to(inbox.dtype)
        assert torch.equal(inbox[: len(expected)].cpu(), expected)


def test_a_tensor_is_staged_whole_only_if_nearly_all_its_columns_are_wanted():
    sources = torch.zeros(3, 64, 64).unbind()
    a, b, c = sources
    picked = [(0, a, a[:, :32]), (1, b, b), (0, a, a[:, 32:]), (2, c, c[:, :32])]
    runs, from_staging, from_sources = split_table(packing(picked), layout_of(sources), 1 << 20)
    assert runs == [Run(source=0, offset=0, nbytes=a.nbytes + b.nbytes, staged_at=0)]
    assert (len(from_staging), from_sources[:, 0].tolist()) == (3, [2])


def test_one_run_never_spans_two_allocations_that_happen_to_touch():
    a, b = torch.zeros(2, 64).unbind()
    addresses = np.array([a.data_ptr(), b.data_ptr()])
    apart = HostLayout.of(addresses, addresses)
    assert len(split_table(packing([(0, a, a), (1, b, b)]), apart, 1 << 20)[0]) == 2
    assert not apart.matches(layout_of([a, b]))


def test_a_source_that_has_shrunk_is_refused():
    source = torch.ones(64)
    fetch = HostFetch([packing([(0, source, source)])], layout_of([source]), 1 << 20, CPU)
    with pytest.raises(SyncError, match="would read outside"):
        fetched(fetch, [source[:32]], torch.zeros(64))


@pytest.mark.gpu
def test_a_staging_buffer_is_neither_read_early_nor_refilled_early():
    """The rounds are long enough, and the current stream late enough, for a missing wait to show."""
    device = torch.device("cuda:0")
    sources = torch.arange(6.0).repeat_interleave(1 << 24).pin_memory().split(1 << 24)
    tables = [packing([(n, source, source)]) for n, source in enumerate(sources)]
    fetch = HostFetch(tables, layout_of(sources), 1 << 30, device)
    for late_cycles in (0, 0, 10**9):
        staging = [torch.zeros(fetch.staging_bytes, dtype=torch.uint8, device=device) for _ in range(STAGING_BUFFERS)]
        inbox, seen = torch.zeros(1 << 24, device=device), []
        for _ in fetch.rounds(PointerTable.of(sources, device), PointerTable.of([inbox], device), staging):
            seen.append(torch.stack(inbox.aminmax()))
            torch.cuda._sleep(late_cycles // 20)
        assert torch.stack(seen).tolist() == [[n, n] for n in range(6)]
