"""The kernels that make, write and check a delta, and their twins, against `Tensor.copy_`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from harness.kernels import RUNNERS, device_of, interpreter_on_new_numpy  # noqa: F401
from harness.strategies import views
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_sglang_fast.kernels import delta_packer, triton_delta, triton_pack
from verl_sglang_fast.kernels.delta_format import CHECKSUM, HEADER_BYTES, LINE, STRIP_BYTES, record_bounds
from verl_sglang_fast.kernels.delta_writer import Delta, DeltaWriter, strips_of
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import make_table
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.sender.deltas.strips import multipliers

DTYPES = [("uint8",) * 3, ("bfloat16",) * 3, ("float32",) * 3, ("int64",) * 3, ("bfloat16", "bfloat16", "float32")]


def make_delta(runner, new, old, whole=False):
    new, old = new.view(torch.uint8), old.view(torch.uint8)
    starts = torch.arange(0, len(new), STRIP_BYTES, device=new.device)
    strips = torch.stack([starts, (len(new) - starts).clamp(max=STRIP_BYTES)], dim=1)
    headers = torch.zeros((len(strips), 2), dtype=torch.int32, device=new.device)
    measure, pack = delta_packer.measure, delta_packer.pack
    if runner == "interpreted":
        measure, pack = triton_pack.launch_measure, triton_pack.launch_pack
    changed = measure(new, old, strips, headers, whole)
    assert changed == (new.view(torch.int16) != old.view(torch.int16)).sum()
    bounds = record_bounds(headers)
    records = torch.zeros(int(bounds[-1]) + 8, dtype=torch.uint8, device=new.device)
    pack(new, old, strips, headers, bounds[:-1], records)
    return Delta(headers, bounds[:-1], records)


def writer_for(runner, table, strips, targets):
    counts, times = multipliers(table)
    device = targets[0].device
    writer = DeltaWriter(table, counts, strips, PointerTable.of(targets, device), device)
    if runner == "interpreted":
        writer._launches = triton_delta.prepare_launches(table, counts, *strips_of(table), device)
    return writer, times


def sums_of(writer, delta):
    sums = torch.zeros_like(delta.headers[:, CHECKSUM]).contiguous()
    list(writer.add_checksums(sums))
    return sums


def versions(count, name, share, device):
    old = torch.randn(count, device=device).mul(100).to(dtype_named(name))
    other = torch.randn(count, device=device).mul(100).to(old.dtype)
    return old, torch.where(torch.rand(count, device=device) < share, other, old)


def row(number, target_view, source_view, dtypes):
    dims = zip(source_view.shape, target_view.stride(), source_view.stride(), strict=True)
    return Copy(number, 0, make_move(target_view.storage_offset(), source_view.storage_offset(), dims), dtypes)


@pytest.mark.parametrize("runner", RUNNERS)
@settings(max_examples=40)
@given(data=st.data())
def test_a_delta_leaves_what_a_copy_would_in_any_strided_target(runner, data):
    torch.manual_seed(0)
    dtypes = data.draw(st.sampled_from(DTYPES))
    target = torch.ones(240, device=device_of(runner)).to(dtype_named(dtypes[2]))
    view = data.draw(views(target))
    count = view.numel()
    old, new = versions(-(-count // 16) * 16, dtypes[0], data.draw(st.sampled_from([0, 0.05, 1])), target.device)
    old[count:] = new[count:] = 0
    order = data.draw(st.permutations(range(view.dim())))

    def as_view(flat):
        packed = flat[:count].view([view.shape[axis] for axis in order])
        return packed.permute([order.index(axis) for axis in sorted(order)])

    view.copy_(as_view(new))
    expected = target.clone()
    view.copy_(as_view(old))
    delta = make_delta(runner, new, old)
    writer, _ = writer_for(runner, make_table([row(0, view, as_view(new), dtypes)]), 1, [target])
    writer.write(delta)
    assert torch.equal(target, expected)
    assert torch.equal(sums_of(writer, delta), delta.headers[:, CHECKSUM])


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("dtypes", DTYPES[:3], ids=lambda dtypes: dtypes[0])
def test_rows_that_share_strips_and_bytes_that_go_into_two_tensors(runner, dtypes):
    torch.manual_seed(0)
    old, new = versions(80 * 256, dtypes[0], 0.03, device_of(runner))
    new.view(torch.int16)[LINE : 2 * LINE] = ~old.view(torch.int16)[LINE : 2 * LINE]  # a count of 256
    first, second = (lambda flat: flat.view(80, 256)[:30]), (lambda flat: flat.view(80, 256)[30:])
    columns = (lambda flat: second(flat)[:, :100]), (lambda flat: second(flat)[:, 100:].T)
    picks = first, first, *columns
    targets = [pick(old).clone(memory_format=torch.contiguous_format) for pick in picks]
    table = make_table([row(number, targets[number], pick(new), dtypes) for number, pick in enumerate(picks)])
    delta = make_delta(runner, new, old)
    writer, times = writer_for(runner, table, len(delta.headers), targets)
    expected = delta.headers[:, CHECKSUM] * times
    assert (sums_of(writer, delta) != expected).all()
    writer.write(delta)
    for target, pick in zip(targets, picks, strict=True):
        assert torch.equal(target.view(torch.uint8), pick(new).contiguous().view(torch.uint8))
    assert torch.equal(sums_of(writer, delta), expected)
    for target in targets:
        target.view(-1).view(torch.uint8)[7] ^= 64
        assert (sums_of(writer, delta) != expected).sum() == 1
        target.view(-1).view(torch.uint8)[7] ^= 64


@pytest.mark.parametrize("runner", RUNNERS[1:])
@pytest.mark.parametrize(("share", "whole"), [(0, False), (0.02, False), (0.7, False), (0, True)])
def test_the_kernels_make_the_twins_bytes(runner, share, whole):
    torch.manual_seed(0)
    old, new = versions(10_000, "bfloat16", share, device_of(runner))
    ours, twins = make_delta(runner, new, old, whole), make_delta("twin", new.cpu(), old.cpu(), whole)
    assert all(torch.equal(one.cpu(), other) for one, other in zip(ours, twins, strict=True))


@pytest.mark.parametrize(("share", "most"), [(0.02, 0.04), (0.006, 0.015), (1, 1.001)])
def test_a_deltas_share_of_the_bytes(share, most):
    torch.manual_seed(0)
    old, new = versions(1 << 21, "bfloat16", share, torch.device("cpu"))
    delta = make_delta("twin", new, old)
    assert share * 0.99 < (len(delta.records) + HEADER_BYTES * len(delta.headers)) / new.nbytes <= most


def test_the_kernels_compile_for_hopper():
    """The interpreter takes code that the compiler refuses."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", "harness.compile_kernels"], env=env, cwd="tests", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert np.array(done.stdout.split(), dtype=int).min() > 0
