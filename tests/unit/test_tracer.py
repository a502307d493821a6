"""The dry run, against really running the same code on tensors that hold their own indices."""

import pytest
import torch
import torch.distributed as dist
from harness.strategies import pairs, views
from harness.toy import Holder
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from verl_sglang_fast.layout.provenance import Fill, Opaque
from verl_sglang_fast.trace.dry_runs import trace_export

STEPS = {
    "flatten": lambda t: t.reshape(-1),
    "transpose": lambda t: t.transpose(0, -1),
    "clone": lambda t: t.clone(),
    "widen": lambda t: t.double(),
    "repeat by cat": lambda t: torch.cat([t, t[..., :1]], -1),
    "stack": lambda t: torch.stack([t, t], 1),
    "pick rows": lambda t: t[torch.tensor([len(t) - 1, 0])],
    "pad": lambda t: torch.nn.functional.pad(t, (1, 2), value=-1),
    "second half": lambda t: t.chunk(2)[-1],
}


def held_elements(pieces):
    """Where each element comes from, or the constant that it is."""
    return {here: o.value if isinstance(o, Fill) else there for o, move in pieces for here, there in pairs(move)}


@given(st.data(), st.lists(st.sampled_from(sorted(STEPS)), max_size=4), st.booleans())
def test_any_chain_of_moves_is_followed(data, steps, in_inference_mode):
    model = Holder({"w": torch.arange(240.0)})
    view = data.draw(views(model.w.data))

    def export():
        tensor = model.w.as_strided(view.shape, view.stride(), view.storage_offset())
        for step in steps:
            tensor = STEPS[step](tensor)
        yield "out", tensor

    with torch.inference_mode(in_inference_mode):
        traced = held_elements(trace_export([model], export).held["out"])
    assert traced == dict(enumerate(next(export())[1].flatten().tolist()))


def test_a_dry_run_changes_no_weight():
    model = Holder({"w": torch.ones(4)})
    trace = trace_export([model], lambda: (("w", w.mul_(2)) for w in [model.w]))
    assert [piece.origin for piece in trace.held["w"]] == [Opaque("aten.mul_.Tensor")]
    assert model.w.tolist() == [1] * 4


@pytest.fixture
def third_of_four_ranks():
    dist.init_process_group("fake", rank=2, world_size=4, store=FakeStore())
    yield
    dist.destroy_process_group()


def test_collectives_keep_only_this_ranks_share(third_of_four_ranks):
    model, mesh = Holder({"w": torch.ones(3)}), init_device_mesh("cpu", (4,))

    def export():
        shards = [torch.empty(3) for _ in range(4)]
        dist.all_gather(shards, model.w)
        yield "listed", torch.cat(shards)
        dist.all_gather_into_tensor(whole := torch.empty(12), model.w)
        yield "flat", whole
        yield "dtensor", DTensor.from_local(model.w, mesh, [Shard(0)]).to(torch.bfloat16).full_tensor()
        for root in (1, 2):
            dist.broadcast(copy := model.w.clone(), root)
            yield f"from {root}", copy
        dist.all_reduce(total := model.w.clone())
        yield "sum", total

    held = trace_export([model], export).held
    assert [held_elements(held[name]) for name in ("listed", "flat", "dtensor")] == [{6: 0, 7: 1, 8: 2}] * 3
    assert held["dtensor"][0].origin.dtypes == ("float32", "bfloat16")
    assert "from 1" not in held and held_elements(held["from 2"]) == {0: 0, 1: 1, 2: 2}
    assert isinstance(held["sum"][0].origin, Opaque)
