"""Arithmetic in a loader or an export, which `direct` repeats in the engine. Every comparison is of bits."""

import copy

import pytest
import torch
from harness.toy import Holder, Pair
from hypothesis import given
from hypothesis import strategies as st

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.pointers import PointerTable, bytes_at
from verl_sglang_fast.layout.dtypes import CASTABLE, dtype_named
from verl_sglang_fast.layout.elementwise import Arithmetic, apply_steps, split_steps
from verl_sglang_fast.layout.moves import Move
from verl_sglang_fast.receiver.direct import CopyTables
from verl_sglang_fast.schedule.planner import PostOp
from verl_sglang_fast.transport.ipc import shared_memory
from verl_sglang_fast.transport.messages import Install

BF16, FP32, CPU = torch.bfloat16, torch.float32, torch.device("cpu")
SHAPE = (24, 40)
MEANINGS = {
    Arithmetic("add", 1.0): lambda tensor: tensor + 1,
    Arithmetic("add", -0.5): lambda tensor: tensor - 0.5,
    Arithmetic("exp"): torch.exp,
    Arithmetic("neg"): torch.neg,
}


def values(seed):
    drawn = torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))
    drawn[0, :6] = torch.tensor([0.0, -0.0, 1, -1, 0.5, 1e-30])
    return drawn


def bits(tensor):
    return tensor.detach().contiguous().view(torch.uint8)


@given(st.sampled_from(CASTABLE), st.lists(st.sampled_from([*CASTABLE, *MEANINGS]), max_size=5))
def test_casts_and_then_steps_in_the_target_give_the_bits_of_the_whole_chain(first, chain):
    source = expected = values(0).to(dtype_named(first))
    steps = [first]
    for step in chain:
        expected = MEANINGS[step](expected) if step in MEANINGS else expected.to(dtype_named(step))
        steps += [step, steps[-1]] if step in MEANINGS else [step]
    split = split_steps(tuple(steps))
    if split is None:
        assert expected.dtype != FP32 and expected.dtype != source.dtype
        return
    for name in split[0]:
        source = source.to(dtype_named(name))
    target = torch.empty(*SHAPE, 2, dtype=expected.dtype)[..., 1].copy_(source)
    apply_steps(split[1], target)
    assert torch.equal(bits(target), bits(expected))


def paths_of_exact_syncs(pair):
    paths = set()
    for seed in (0, 1, 0):
        pair.source.w.data.copy_(values(seed))
        fresh = copy.deepcopy(pair.engine)
        fresh.load_weights([(name, tensor.detach().clone()) for name, tensor in pair.export()])
        pair.sleep_and_wake()
        paths.add(pair.sync().path)
        for name, tensor in pair.engine.named_parameters():
            assert torch.equal(bits(tensor), bits(getattr(fresh, name))), name
    return paths


def same(tensor):
    return tensor


def pair_of(trained, exported, loaded, served):
    def loader(model, weights):
        for _, tensor in weights:
            model.w.data.copy_(loaded(tensor))

    source, engine = Holder({"w": values(0).to(trained)}), Holder({"w": values(0).to(served)}, loader)
    return Pair(source, engine, lambda source: (("w", exported(w)) for w in [source.w]))


@pytest.mark.parametrize(
    ("trained", "exported", "loaded", "served"),
    [
        (BF16, same, lambda w: w.add_(1.0), BF16),
        (BF16, same, lambda w: w + 1, FP32),  # rounds to bf16 after the add
        (BF16, same, lambda w: w.float() + 1, FP32),  # does not
        (BF16, same, lambda w: w.float() + 2**-9 + 1, BF16),
        (BF16, same, lambda w: -torch.exp(w.float()), FP32),
        (BF16, same, lambda w: -(w - 1), BF16),
        (BF16, same, lambda w: torch.add(w, 1.0, out=torch.empty_like(w)), BF16),
        (FP32, lambda w: w.bfloat16() + 1, same, BF16),
        (BF16, lambda w: w.clone().add_(1), lambda w: w - 1, BF16),  # the two do not cancel
        (BF16, lambda w: torch.cat([w[:, :7] + 1, w[:, 7:]], 1), lambda w: w.t().reshape(SHAPE), BF16),
        (BF16, lambda w: torch.nn.functional.pad(w[:-2], (0, 0, 0, 2), value=3), lambda w: w + 1, BF16),
    ],
)
def test_arithmetic_goes_direct(trained, exported, loaded, served):
    assert paths_of_exact_syncs(pair_of(trained, exported, loaded, served)) == {"direct"}


@pytest.mark.parametrize(
    ("trained", "exported", "loaded", "reason"),
    [
        (FP32, same, lambda w: w + 1, "would round: float32, add 1, float32, bfloat16"),
        (BF16, same, lambda w: w + 0.1, "loaded through aten.add"),
        (BF16, same, lambda w: w - 0, "loaded through aten.sub"),
        (BF16, same, lambda w: w.add(1, alpha=2), "loaded through aten.add"),
        (BF16, same, lambda w: w + torch.tensor(1.0), "loaded through aten.add"),
        (BF16, same, lambda w: w.half() + 2.0**20, "loaded through aten.add"),
        (BF16, same, lambda w: w.double() + 1, "loaded through aten.add"),
        (BF16, same, lambda w: torch.add(w, 1.0, out=torch.empty_like(w, dtype=FP32)), "loaded through aten.add"),
        (BF16, torch.exp, same, "exported through aten.exp"),
    ],
)
def test_what_could_not_be_repeated_exactly_streams(caplog, trained, exported, loaded, reason):
    assert paths_of_exact_syncs(pair_of(trained, exported, loaded, BF16)) == {"stream"}
    assert reason in caplog.text


def test_an_export_that_adds_to_the_trainers_own_weights_streams(caplog):
    pair_of(BF16, lambda w: w.data.add_(1), same, BF16)
    assert "the trainer's export changes its own w" in caplog.text


def with_and_without_one(model, weights):
    for _, tensor in weights:
        model.plain.data.copy_(tensor)
        model.shifted.data.copy_(model.plain.data + 1)
        model.again.data.copy_(model.shifted.data)


def three_copies():
    return Holder({name: values(0) for name in ("plain", "shifted", "again")}, with_and_without_one)


def test_an_echo_reads_the_result_of_arithmetic():
    pair = Pair(Holder({"w": values(0)}), three_copies(), lambda source: (("w", w - 2) for w in [source.w]))
    assert paths_of_exact_syncs(pair) == {"direct"}
    assert pair.sync().nbytes == 2 * pair.source.w.nbytes


def test_arithmetic_happens_once_when_the_head_start_is_redone():
    memory = shared_memory(CPU)
    block = memory.allocate(2 * values(0).nbytes)
    first, second = bytes_at(block.address, block.nbytes, CPU).view(FP32).view(2, *SHAPE)
    pair = Pair(Holder({"w": first}), three_copies(), path="direct")
    assert paths_of_exact_syncs(pair) == {"direct"}
    pair.source.w.data = second
    assert paths_of_exact_syncs(pair) == {"direct"}
    pair.sender.prepare()  # makes the engine unmap it
    memory.free(block)


@pytest.mark.parametrize(
    ("target", "move"),
    [(1, Move(0, 0, ())), (-1, Move(0, 0, ())), (0, Move(-1, 0, ())), (0, Move(1, 0, ((4, 1, 0),)))],
)
def test_arithmetic_outside_its_tensor_is_refused(target, move):
    tensor, steps = torch.zeros(4), ("float32", Arithmetic("neg"), "float32")
    with pytest.raises(SyncError, match="outside its tensor"):
        CopyTables(Install(b"", [], b"", [], b"", [PostOp(target, move, steps)]), PointerTable.of([tensor], CPU), CPU)


def test_a_loader_that_rebinds_a_derived_tensor_and_makes_an_alias_goes_direct():
    def loader(model, weights):
        for _, tensor in weights:
            model.w.data.copy_(tensor)
            model.shifted, model.alias = torch.nn.Parameter(model.w.data + 1, False), model.w.data[3]

    pair = Pair(Holder({"w": values(0)}), Holder({"w": values(0), "shifted": values(0)}, loader))
    address = pair.engine.shifted.data_ptr()
    assert paths_of_exact_syncs(pair) == {"direct"}
    assert pair.engine.shifted.data_ptr() == address and pair.engine.alias.data_ptr() == pair.engine.w[3].data_ptr()
