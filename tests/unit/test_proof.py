"""Loaders and exports that do ordinary things, and weights that could hide a wrong plan."""

import ctypes
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from harness.toy import Holder, Pair, copy_by_name, raw_copy
from test_sync import BOTH_PATHS, matrices, oracle

from verl_sglang_fast.errors import NotDirect, SyncError
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.trace import dry_runs as trace


def warnings(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


def steps(pair, count=3):
    """Yields the path of each sync. The first sends the weights as they are."""
    for _ in range(count):
        pair.sleep_and_wake()
        yield pair.sync().path
        for parameter in pair.source.parameters():
            parameter.data.normal_()


@dataclass(slots=True)
class Slotted:
    tensor: torch.Tensor


def in_a_closure(tensor):
    return lambda: tensor


HIDING_PLACES = {
    "helper": lambda engine, tensor: setattr(engine, "helper", SimpleNamespace(inner={"key": [tensor]})),
    "slot": lambda engine, tensor: setattr(engine, "helper", Slotted(tensor)),
    "closure": lambda engine, tensor: setattr(engine, "helper", in_a_closure(tensor)),
    "partial": lambda engine, tensor: setattr(engine, "helper", partial(print, end=tensor)),
    "attribute of a parameter": lambda engine, tensor: setattr(engine.w, "transposed", tensor),
}
OUTSIDE = {}


def also_writing_outside(write, model, weights):
    for _, tensor in weights:
        model.w.data.copy_(tensor)
        write(OUTSIDE["tensor"], tensor.t())


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize(("write", "path"), [(torch.Tensor.copy_, "direct"), (raw_copy, "stream")], ids=["seen", "raw"])
def test_all_that_a_load_writes_is_synced_even_if_the_engine_began_with_the_right_values(caplog, place, write, path):
    source = Holder(matrices("w"))
    engine = Holder({"w": source.w.clone()}, partial(also_writing_outside, write))
    derived = OUTSIDE["tensor"] = source.w.t().contiguous()
    HIDING_PLACES[place](engine, derived)
    for taken in steps(Pair(source, engine)):
        assert taken == path and torch.equal(derived, source.w.t()) and torch.equal(engine.w, source.w)
    assert ("the proof found a difference" in warnings(caplog)) == (path == "stream")


def test_a_write_to_a_tensor_that_the_model_does_not_hold_rules_out_direct(caplog):
    derived = OUTSIDE["tensor"] = torch.zeros(64, 64)
    pair = Pair(Holder(matrices("w")), Holder(matrices("w"), partial(also_writing_outside, torch.Tensor.copy_)))
    for path in steps(pair):
        assert path == "stream" and torch.equal(derived, pair.source.w.t())
    assert "writes a tensor that its model does not hold" in warnings(caplog)


@pytest.mark.parametrize("start", [torch.zeros(8, 8), torch.ones(8, 8), torch.randn(8, 8)], ids=["0", "1", "equal"])
def test_a_plan_that_swaps_two_equal_tensors_fails_the_proof(caplog, monkeypatch, start):
    record = trace._record_export

    def swapping(tracer, weights, manifest, held):
        record(tracer, weights, manifest, held)
        for name, other in ("ab", "ba"):
            held[name] = [Piece(Ref(other, origin.steps), move) for origin, move in held[name]]

    monkeypatch.setattr(trace, "_record_export", swapping)
    pair = Pair(*(Holder({name: start.clone() for name in "ab"}) for _ in range(2)))
    for path in steps(pair):
        assert path == "stream" and torch.equal(pair.engine.a, pair.source.a)
    assert "the proof found a difference in a, b" in warnings(caplog)


def test_a_fault_that_only_the_real_weights_show_fails_the_proof(caplog):
    def clipping(model, weights):
        for _, tensor in weights:
            model.w.data.copy_(tensor if tensor.is_meta else tensor.clamp(-50, 50))

    pair = Pair(Holder({"w": torch.full((4,), 100.0)}), Holder({"w": torch.zeros(4)}, clipping))
    assert pair.sync().path == "stream" and pair.engine.w.tolist() == [50] * 4
    assert "the proof found a difference in w" in warnings(caplog)


def test_the_proof_never_writes_the_trainer():
    source = Holder(matrices("a", "b"))
    before, seen = source.a.clone(), []

    def loader(model, weights):
        for name, tensor in weights:
            if not tensor.is_meta:
                seen.append((torch.equal(OUTSIDE["a"], before), torch.equal(tensor, before)))
            copy_by_name(model, [(name, tensor)])

    OUTSIDE["a"] = source.a
    assert Pair(source, Holder(matrices("a", "b"), loader)).sync().path == "direct"
    assert seen == [(True, True), *[(True, False)] * 3]


def test_test_values_that_a_loader_keeps_are_an_error():
    def summing(model, weights):
        for _, tensor in weights:
            model.w.data.copy_(tensor)
            if not tensor.is_meta:
                model.total += tensor

    engine = Holder(matrices("w"), summing)
    engine.total = torch.zeros(64, 64)
    with pytest.raises(SyncError, match=r"gives another total each time.*path=stream"):
        Pair(Holder(matrices("w")), engine).sync()


def test_a_loader_that_refuses_the_test_values_names_the_remedy():
    def positive(model, weights):
        for _, tensor in weights:
            if not tensor.is_meta and tensor.min() < 0:
                raise ValueError("negative")
            model.w.data.copy_(tensor)

    with pytest.raises(SyncError, match=r"test values failed.*negative.*path=stream"):
        Pair(Holder({"w": torch.ones(64)}), Holder({"w": torch.ones(64)}, positive)).sync()


@pytest.mark.parametrize("turn", [torch.clone, torch.Tensor.bfloat16, lambda t: torch.empty_like(t).copy_(t)])
def test_a_copy_of_a_transposed_tensor_has_pytorchs_strides(turn):
    def loader(model, weights):
        for _, tensor in weights:
            model.w.data.copy_(turn(tensor.t()).as_strided((64, 64), (64, 1)))

    pair = Pair(Holder({"w": torch.ones(64, 64)}), Holder(matrices("w"), loader))
    pair.sync()
    assert oracle(pair) == ["direct"] * 3


@pytest.mark.parametrize("read", [torch.Tensor.tolist, lambda order: order.numpy().tolist()], ids=["tolist", "numpy"])
@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_an_export_that_reads_values_falls_back(caplog, read, eager):
    def export(source):
        order = read(source.order) if eager else None
        return (("w", w[order or read(source.order)]) for w in [source.w])

    source = Holder(matrices("w", rows=4))
    source.register_buffer("order", torch.arange(4))
    pair = Pair(source, Holder(matrices("w", rows=4)), export)
    pair.sync()
    source.order.copy_(source.order.flip(0))
    assert pair.sync().path == "stream" and torch.equal(pair.engine.w, source.w.flip(0))
    assert "depend on the values of the weights" in warnings(caplog)


@BOTH_PATHS
def test_a_nan_is_named_and_does_not_fail_the_proof(caplog, path):
    source = Holder(matrices("a", "b", dtype=torch.bfloat16))
    source.b.data[3, 5] = torch.nan
    engine = Holder(matrices("a", "b", dtype=torch.bfloat16))
    pair = Pair(source, engine, lambda source: ((name, w.float()) for name, w in source.named_parameters()), path=path)
    assert pair.sync().path == path
    assert warnings(caplog).endswith("put NaNs into the engine's b")
    torch.testing.assert_close(engine.b, source.b, rtol=0, atol=0, equal_nan=True)


def test_a_nan_in_the_padding_between_rows_is_no_weight(caplog):
    engine = Holder({"a": torch.full((64, 72), torch.nan)[:, :64]})
    assert Pair(Holder(matrices("a")), engine).sync().proved
    assert not warnings(caplog)


def remembering(model, weights):
    for name, tensor in weights:
        if name == "w" or name not in model.loaded:
            model.loaded.add(name)
            getattr(model, name).data.copy_(tensor)


def remembering_pair(**options):
    engine = Holder(matrices("w", "frozen"), remembering)
    engine.loaded = set()
    return Pair(Holder(matrices("w", "frozen")), engine, **options)


def test_stream_is_proved_to_write_all_that_sleep_drops():
    pair = remembering_pair(path="stream")
    assert not pair.engine.loaded
    paths = steps(pair)
    next(paths)
    assert torch.equal(pair.engine.frozen, pair.source.frozen)
    with pytest.raises(SyncError, match=r"does not write all of frozen.*sleep=backup"):
        next(paths)
    with pytest.raises(SyncError, match="must not generate"):
        pair.engine.forward()


def test_and_the_remedy_works():
    pair = remembering_pair(path="stream", sleep="backup")
    assert not any(pair.sync().proved for _ in range(3))
    assert torch.equal(pair.engine.frozen, pair.source.frozen)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])
def test_one_element_pair_that_a_load_leaves_out_is_found(dtype):
    def loader(model, weights):
        for _, tensor in weights:
            model.w.data.view(-1)[0 if tensor.is_meta else 2 :] = tensor.view(-1)[0 if tensor.is_meta else 2 :]

    pair = Pair(Holder(matrices("w", dtype=dtype)), Holder(matrices("w", dtype=dtype), loader), path="stream")
    with pytest.raises(SyncError, match="does not write all of w"):
        pair.sync()


def test_integers_are_never_dropped():
    tensors = lambda: {"ids": torch.randint(-20, 20, (64,), dtype=torch.int16)}  # noqa: E731
    pair = Pair(Holder(tensors()), Holder(tensors()))
    assert pair.receiver.sleep_backup.nbytes == pair.engine.ids.nbytes
    assert pair.sync().path == "direct" and torch.equal(pair.engine.ids, pair.source.ids)


def test_stream_is_proved_twice_and_then_as_verify_every_says():
    pair = Pair(Holder(matrices("w")), Holder(matrices("w")), path="stream", verify_every=3)
    assert [pair.sync().proved for _ in range(7)] == [True, True, False, True, False, False, True]


def caching(source):
    if not hasattr(source, "half_copy"):
        source.half_copy = torch.empty_like(source.w, dtype=torch.bfloat16)
    yield "w", source.half_copy.copy_(source.w)


def moving(source):
    yield "w", source.to(torch.bfloat16).w


@pytest.mark.parametrize("export", [caching, moving])
def test_a_dry_run_leaves_the_trainer_as_it_was(caplog, export):
    source = Holder(matrices("w"))
    before = source.w.data
    pair = Pair(source, Holder(matrices("w")), export)
    assert not hasattr(source, "half_copy") and source.w.is_set_to(before)
    assert oracle(pair) == ["stream"] * 3
    assert "the trainer's export changes its own" in warnings(caplog)


@pytest.mark.parametrize("fails", [False, True])
def test_a_dry_run_leaves_the_engine_as_it_was(fails):
    class Engine(Holder):
        calls = 0

        def load_weights(self, weights):
            copy_by_name(self, weights)
            Engine.calls += 1
            self.helper.names["w"].append("loaded")
            self.w.was_loaded, self.child, self.w.data = True, torch.nn.Identity(), self.w.data.t()
            self.scale.mul_(2)
            OUTSIDE["tensor"].add_(1)
            del self.scale
            assert not fails

    engine, OUTSIDE["tensor"] = Engine(matrices("w")), torch.zeros(3)
    engine.helper, engine.scale, before = SimpleNamespace(names={"w": []}), torch.ones(3), engine.w.data
    Pair(Holder(matrices("w")), engine)
    assert (Engine.calls, engine.helper.names, vars(engine.w), list(engine.children())) == (0, {"w": []}, {}, [])
    assert engine.w.is_set_to(before) and engine.scale.tolist() == [1] * 3 and not OUTSIDE["tensor"].any()


def test_a_dry_run_that_really_writes_a_loaded_engine_is_an_error():
    def loader(model, weights):
        copy_by_name(model, weights)
        ctypes.memmove(model.w.data_ptr(), model.w.data_ptr() + 4, 8)

    with pytest.raises(SyncError, match="dry run of the engine's loader really changed w"):
        Pair(Holder(matrices("w")), Holder(matrices("w"), loader), trainer=NotDirect("it is exotic")).sync()


@BOTH_PATHS
@pytest.mark.parametrize("fired", [(), ("save",), ("restore",)], ids=["neither", "save", "restore"])
def test_a_sleep_that_misses_a_hook_is_an_error_for_good(path, fired):
    pair = Pair(Holder(matrices("w")), Holder(matrices("w", "frozen")), path=path)
    oracle(pair)
    for hook in fired:
        getattr(pair.receiver.sleep_backup, hook)()
    with pytest.raises(SyncError, match="slept without sglang_fast's save and restore"):
        pair.sender.sync(pair.export(), slept=True)
    pair.sleep_and_wake()
    with pytest.raises(SyncError, match="slept without sglang_fast's save and restore"):
        pair.sync()
    with pytest.raises(SyncError, match="must not generate"):
        pair.engine.forward()
