"""Tensors and modules that are rebound, swapped, replaced or untied, at either end, in a load or between syncs."""

from unittest import mock

import pytest
import torch
from harness.toy import Holder, Pair
from test_sync import BOTH_PATHS, matrices, oracle
from torch import nn

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.sender.export import ExportTracer
from verl_sglang_fast.trace.dry_runs import trace_export
from verl_sglang_fast.transport.ipc import shared_memory
from verl_sglang_fast.transport.rank_group import RankGroup
from verl_sglang_fast.transport.ring import slots_of

TABLES = {}


def by_path(model, weights):
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in weights:
        if name in parameters:
            parameters[name].data.copy_(tensor)


def build(loader=by_path):
    model = Holder({}, loader)
    model.first, model.second = Holder(matrices("a", "b")), Holder(matrices("a", "b"))
    model.head = Holder({})
    model.head.a = model.first.a
    return model


def export(source):
    return source.named_parameters(remove_duplicate=False)


def fresh():
    return nn.Parameter(torch.randn(64, 64), requires_grad=False)


def swap(owner, left, right):
    one, other = getattr(owner, left), getattr(owner, right)
    setattr(owner, left, other)
    setattr(owner, right, one)


def swap_data(model):
    model.second.a.data, model.second.b.data = model.second.b.data, model.second.a.data


CHANGES = {
    "new data": lambda model: setattr(model.second.a, "data", fresh().data),
    "transposed": lambda model: setattr(model.second.a, "data", model.second.a.data.t()),
    "new parameter": lambda model: setattr(model.second, "a", fresh()),
    "swapped parameters": lambda model: swap(model.second, "a", "b"),
    "swapped data": swap_data,
    "new module": lambda model: setattr(model, "second", Holder(matrices("a", "b"))),
    "swapped modules": lambda model: swap(model, "first", "second"),
    "untied": lambda model: setattr(model.head, "a", fresh()),
    "tied": lambda model: setattr(model.second, "b", model.first.b),
}


@BOTH_PATHS
@pytest.mark.parametrize("side", ["source", "engine"])
@pytest.mark.parametrize("syncs", [0, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_syncs(path, side, syncs, change):
    pair = Pair(build(), build(), export, path=path)
    for _ in range(syncs):
        pair.sync()
    CHANGES[change](getattr(pair, side))
    assert oracle(pair) == [path] * 3


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_a_trace_made_ahead_is_used_unless_the_trainer_has_changed_since(change):
    pair = Pair(build(), build(), export)
    ahead = ExportTracer(pair.trainer, RankGroup(10), torch.device("cpu"))
    ahead.trace_ahead()
    if change:
        CHANGES[change](pair.source)
    with mock.patch("verl_sglang_fast.sender.export.trace_export", wraps=trace_export) as tracing:
        pair.sender = pair.connect(ahead, path="direct")
    if change not in ("new data", "swapped data"):  # after those, only addresses differ
        assert tracing.called == bool(change)
    assert oracle(pair) == ["direct"] * 3


@pytest.mark.parametrize("change", ["new data", "new parameter", "new module", "untied"])
@pytest.mark.parametrize("seen", [True, False], ids=["in the dry run too", "only for real"])
def test_a_change_during_each_load(change, seen):
    def loader(model, weights):
        if seen or torch.utils._python_dispatch._get_current_dispatch_mode() is None:
            CHANGES[change](model)
        by_path(model, weights)

    pair = Pair(build(), build(loader), export)
    oracle(pair)


def test_a_head_start_does_not_write_memory_that_has_changed_hands():
    pair = Pair(build(), build(), export, path="direct")
    oracle(pair)
    engine = pair.engine
    engine.frozen, engine.second.a = engine.second.a, fresh()
    assert oracle(pair) == ["direct"] * 3


@pytest.mark.parametrize("swapped", [False, True])
def test_a_loader_may_rebuild_a_container_of_the_same_tensors_at_each_load(swapped):
    """DeepSeek's loader in SGLang 0.4 lists its experts again."""

    def loader(model, weights):
        by_path(model, weights)
        model.listed = {0: [model.second.a.data]}

    engine = build(loader)
    loader(engine, [])
    pair = Pair(build(), engine, export, path="direct")
    assert oracle(pair) == ["direct"] * 3 and not pair.sync().proved
    pair.engine.listed = {0: [fresh() if swapped else pair.engine.second.a.data]}
    assert pair.sync().proved == swapped


def test_a_cache_in_a_new_dict_that_replaces_an_empty_one_is_synced():
    def loader(model, weights):
        by_path(model, weights)
        for cached in model.caches.values():
            cached.copy_(model.second.a.t())

    engine = build(loader)
    engine.caches = {}
    pair = Pair(build(), engine, export, path="direct")
    oracle(pair)
    engine.caches = {"transposed": torch.zeros(64, 64)}
    pair.sync()
    assert torch.equal(engine.caches["transposed"], pair.source.second.a.t())


def test_a_slow_search_for_new_tensors_does_not_delay_the_copies():
    class Slow(list):
        def __len__(self):
            had_the_weights.append(engine.first.a.equal(source.first.a))
            return 1

    source, engine, had_the_weights = build(), build(), []
    engine.notes = Slow([0])
    cpu, weight = torch.device("cpu"), source.first.a
    (shared,) = slots_of(shared_memory(cpu).allocate(weight.nbytes), weight.nbytes, cpu)  # as a GPU's memory is
    weight.data = shared.view(weight.dtype).view(weight.shape).normal_()
    pair = Pair(source, engine, export, path="direct")
    oracle(pair)
    source.first.a.data.normal_()
    had_the_weights.clear()
    pair.sync()
    assert had_the_weights and all(had_the_weights)


def test_a_tensor_that_sleep_has_dropped_and_that_no_sync_now_writes_is_an_error():
    pair = Pair(build(), build(), export)
    oracle(pair)
    pair.sleep_and_wake()
    pair.engine.frozen, pair.engine.second.a = pair.engine.second.a, fresh()
    with pytest.raises(SyncError, match="does not write all of frozen"):
        pair.sync()


@pytest.mark.parametrize("declared", [False, True], ids=["new attribute", "was None"])
def test_a_cache_that_the_engine_makes_later_is_synced(declared):
    def loader(model, weights):
        by_path(model, weights)
        if getattr(model, "cache", None) is not None:
            model.cache.copy_(model.first.a.t())

    pair = Pair(build(), build(loader), export)
    if declared:
        pair.engine.cache = None
    oracle(pair)
    pair.engine.cache = torch.zeros(64, 64)
    assert oracle(pair) == ["direct"] * 3
    assert torch.equal(pair.engine.cache, pair.source.first.a.t())


def test_a_cache_that_a_load_discards_rules_out_direct():
    def loader(model, weights):
        by_path(model, weights)
        model.cache = None

    pair = Pair(build(), build(loader), export)
    assert oracle(pair) == ["direct"] * 3
    pair.engine.cache = pair.engine.first.a * 2
    assert pair.sync().path == "stream" and pair.engine.cache is None


def test_a_parameter_that_both_models_gain_is_synced():
    pair = Pair(build(), build(), export)
    oracle(pair)
    pair.source.second.c, pair.engine.second.c = fresh(), fresh()
    assert oracle(pair) == ["direct"] * 3


def test_a_global_table_that_the_loader_reads_may_change():
    def loader(model, weights):
        for name, tensor in weights:
            model.experts.data[TABLES["places"]["ab".index(name)].item()] = tensor

    TABLES["places"] = torch.tensor([0, 1])
    pair = Pair(Holder(matrices("a", "b")), Holder({"experts": torch.zeros(2, 64, 64)}, loader))
    oracle(pair)
    TABLES["places"].copy_(torch.tensor([1, 0]))
    assert oracle(pair) == ["direct"] * 3


def test_what_a_forward_pass_ordinarily_changes_costs_no_second_proof():
    """SGLang's MLA gives one of its modules a second name in its first forward pass."""
    pair = Pair(build(), build(), export)
    pair.sync()
    pair.engine.head.alias, pair.engine.steps, pair.engine.views = pair.engine.first, 1, [pair.engine.first.a.data]
    pair.source.first.activation = torch.zeros(3)
    pair.sleep_and_wake()
    assert pair.engine.first.a.isnan().all()
    assert not pair.sync().proved
