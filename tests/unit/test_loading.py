"""How the engine calls its loader, on toy models: by layer, with a draft model, in FP8, and where it rebinds."""

import weakref

import pytest
import torch
from harness.toy import Holder, Pair, copy_by_name
from test_sync import matrices, oracle

from verl_sglang_fast.errors import NotDirect, SyncError
from verl_sglang_fast.receiver.receiver import Receiver

TINY_MB = 1 / 64
BOTH_PATHS = pytest.mark.parametrize("path", ["direct", "stream"])
UNTRACEABLE = NotDirect("it is exotic")
NAMES = [f"layers_{layer}_{half}" for layer in range(4) for half in ("left", "right")]


def dotted(source):
    return ((name.replace("_", "."), tensor) for name, tensor in source.named_parameters())


def by_dotted_name(model, weights):
    copy_by_name(model, ((name.replace(".", "_"), tensor) for name, tensor in weights))


@pytest.mark.parametrize("trainer", [None, UNTRACEABLE], ids=["traced", "untraceable"])
def test_a_loader_that_collects_never_holds_more_than_a_layer(trainer):
    held = []

    def collecting(model, weights):
        weights = sorted(weights, key=lambda pair: pair[0])
        held.append(len(weights))
        by_dotted_name(model, weights)

    pair = Pair(Holder(matrices(*NAMES)), Holder(matrices(*NAMES), collecting), dotted, trainer, path="stream")
    assert oracle(pair) == ["stream"] * 3
    held.clear()
    pair.sync()
    assert held == [2] * 4


def test_a_loader_that_does_not_collect_gets_one_call():
    pair = Pair(Holder(matrices(*NAMES)), Holder(matrices(*NAMES), by_dotted_name), dotted, path="stream")
    pair.sync()
    assert pair.engine.real_loads == 1


def joining_two_layers(model, weights):
    weights = dict(weights)
    if {"layers.0.left", "layers.3.right"} <= weights.keys():
        model.both.data.copy_(torch.cat([weights["layers.0.left"], weights["layers.3.right"]]))


@BOTH_PATHS
def test_a_collecting_loader_that_joins_layers_gets_one_call(path):
    pair = Pair(Holder(matrices(*NAMES)), Holder(matrices("both", rows=128), joining_two_layers), dotted, path=path)
    assert oracle(pair) == [path] * 3


def test_and_if_that_shows_only_after_the_first_sync_the_engine_does_not_generate():
    pair = Pair(Holder(matrices(*NAMES)), Holder(matrices("both", rows=128), joining_two_layers), dotted, UNTRACEABLE)
    with pytest.raises(SyncError, match="cannot take one layer at a time: it would get both wrong"):
        pair.sync()
    with pytest.raises(SyncError, match="must not generate"):
        pair.engine.forward()


def peeking(model, weights):
    weights = dict(weights)
    if "layers.0.left" not in weights or weights["layers.0.left"].isfinite().all():
        joining_two_layers(model, weights)


def raising_in_a_dry_run(model, weights):
    weights = dict(weights)
    assert "layers.0.left" not in weights or not weights["layers.0.left"].is_meta
    joining_two_layers(model, weights)


def scaling(model, weights):
    weights = dict(weights)
    if "layers.3.right" in weights:
        model.both.data.copy_((weights["layers.3.right"] * weights.get("layers.0.left", 1)).repeat(2, 1))


@pytest.mark.parametrize("loader", [peeking, raising_in_a_dry_run, scaling])
def test_a_collecting_loader_gets_one_call_unless_calls_by_layer_are_shown_equal(caplog, loader):
    pair = Pair(Holder(matrices(*NAMES)), Holder(matrices("both", rows=128), loader), dotted)
    assert oracle(pair) == ["stream"] * 3
    assert "a load will hold the whole model twice" in caplog.text
    with pytest.raises(SyncError, match="cannot take one layer at a time"):
        Pair(Holder(matrices(*NAMES)), Holder(matrices("both", rows=128), loader), dotted, UNTRACEABLE).sync()


def only(*names):
    return lambda model, weights: copy_by_name(model, (pair for pair in weights if pair[0] in names))


def with_draft(draft_loader, path):
    source, target = (
        Holder(matrices("a", "shared", "mtp", "b")),
        Holder(matrices("a", "shared", "b"), only("a", "shared", "b")),
    )
    draft = Holder(matrices("mtp"), draft_loader)
    draft.shared = target.shared
    return Pair(source, target, receiver=Receiver(target, draft=draft), path=path, bucket_mb=TINY_MB), draft


@BOTH_PATHS
def test_a_draft_model_is_synced_in_the_same_pass(path):
    pair, draft = with_draft(only("mtp", "shared"), path)
    assert oracle(pair) == [path] * 3
    assert torch.equal(draft.mtp, pair.source.mtp)


@pytest.mark.parametrize("broken", ["draft", "target"])
def test_neither_loader_waits_for_one_that_has_failed(broken):
    def failing(model, weights):
        next(iter(weights))
        raise KeyError("no such weight")

    pair, draft = with_draft(only("mtp"), "stream")
    (draft if broken == "draft" else pair.engine).loader = failing
    with pytest.raises(SyncError, match="no such weight"):
        pair.sync()


@pytest.mark.parametrize("trainer", [None, UNTRACEABLE], ids=["traced", "untraceable"])
def test_tensors_that_a_loader_rebinds_keep_their_addresses(trainer):
    def rebinding(model, weights):
        for _, tensor in weights:
            model.w.data = tensor
            model.derived = tensor + 1

    engine = Holder(matrices("w"), rebinding)
    engine.derived = torch.zeros(64, 64)
    in_a_graph = weakref.ref(engine.derived), engine.w.data
    pair = Pair(Holder(matrices("w")), engine, trainer=trainer)
    assert oracle(pair) == ["stream"] * 3
    assert in_a_graph[0]() is engine.derived and torch.equal(engine.derived, pair.source.w + 1)
    assert in_a_graph[1].is_set_to(engine.w) and torch.equal(engine.w, pair.source.w)


@pytest.mark.parametrize(
    ("sent", "held", "message"),
    [
        (torch.bfloat16, torch.float8_e4m3fn, "holds w in FP8, but the sync sends them unquantized"),
        (torch.float8_e4m3fn, torch.bfloat16, "holds w unquantized, but the sync sends them in FP8"),
    ],
)
def test_a_cast_into_or_out_of_fp8_is_refused(sent, held, message):
    pair = Pair(Holder(matrices("w", dtype=sent)), Holder(matrices("w", dtype=held)), trainer=UNTRACEABLE)
    with pytest.raises(SyncError, match=f"{message}.*SGLANG_FP8_IGNORED_LAYERS"):
        pair.sync()
