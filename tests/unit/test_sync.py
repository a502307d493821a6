"""The sender and the receiver on toy models that provoke one fault each."""

import copy
import gc
import re

import psutil
import pytest
import torch
from harness.toy import Holder, Pair, copy_by_name

from verl_sglang_fast.errors import NotDirect, SyncError
from verl_sglang_fast.kernels.pointers import bytes_at
from verl_sglang_fast.receiver.direct import CopyTables
from verl_sglang_fast.transport.ipc import shared_memory

TINY_MB = 1 / 64
ROWS = 64  # a matrix of 64 x 64 floats fills one tiny bucket
CPU = torch.device("cpu")
BOTH_PATHS = pytest.mark.parametrize("path", ["direct", "stream"])


def matrices(*names, rows=ROWS, dtype=torch.float32):
    return {name: torch.randn(rows, 64).to(dtype) for name in names}


def oracle(pair):
    """Sync three sets of weights into a destroyed engine, comparing with one plain `load_weights` call each time."""
    reports = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        for parameter in pair.source.parameters():
            parameter.data.copy_(torch.randn(parameter.shape))
        fresh = copy.deepcopy(pair.engine)
        fresh.load_weights([(name, tensor.detach().clone()) for name, tensor in pair.export()])
        pair.sleep_and_wake()
        reports.append(pair.sync())
        torch.testing.assert_close(pair.engine.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    return [report.path for report in reports]


def join_halves(model, weights):
    halves = {}
    for name, tensor in weights:
        halves[name] = tensor
        if {"left", "right"} <= halves.keys():
            model.both.data.copy_(torch.cat([halves.pop("left"), halves.pop("right")]))


@BOTH_PATHS
@pytest.mark.parametrize("order", [("left", "a", "b", "c", "right"), ("right", "left")])
def test_tensors_that_the_loader_joins_may_be_buckets_apart(path, order):
    engine = Holder(matrices("both", rows=2 * ROWS), join_halves)
    assert oracle(Pair(Holder(matrices(*order)), engine, path=path, bucket_mb=TINY_MB)) == [path] * 3


@BOTH_PATHS
def test_a_loader_may_keep_every_tensor(path):
    names = [f"w{number}" for number in range(12)]
    engine = Holder(matrices(*names, rows=20), lambda model, weights: copy_by_name(model, list(weights)))
    assert oracle(Pair(Holder(matrices(*names, rows=20)), engine, path=path, bucket_mb=TINY_MB)) == [path] * 3


@BOTH_PATHS
def test_the_later_of_two_writes_wins(path):
    def loader(model, weights):
        given = dict(weights)
        model.w.data.copy_(given["a"])
        model.w.data[5:30, 7:20] = given["b"][:25, :13]
        model.w.data[60:].fill_(0.5)

    assert oracle(Pair(Holder(matrices("a", "b")), Holder(matrices("w"), loader), path=path)) == [path] * 3


@BOTH_PATHS
def test_odd_tensors(path):
    def tensors():
        return {
            "three": torch.zeros(3, dtype=torch.bfloat16),
            "five": torch.zeros(5),
            "scalar": torch.zeros(()),
            "empty": torch.zeros(0, 4),
            "large": torch.zeros(300, 301).t(),  # above the bucket
            "last": torch.zeros(7, 9, dtype=torch.float16),
        }

    def export(source):
        for name, tensor in source.named_parameters():
            yield name, torch.stack([tensor, tensor], -1)[..., 1] if name == "last" else tensor

    pair = Pair(Holder(tensors()), Holder(tensors()), export, path=path, bucket_mb=TINY_MB)
    assert oracle(pair) == [path] * 3


@BOTH_PATHS
def test_a_tensor_that_requires_grad(path):
    source = Holder(matrices("w")).requires_grad_()

    def export(source):
        with torch.enable_grad():
            derived = source.w.clone()
        yield "w", derived

    assert oracle(Pair(source, Holder(matrices("w")), export, path=path)) == [path] * 3


@BOTH_PATHS
def test_a_generator_may_reuse_its_memory(path):
    def export(source):
        scratch = torch.empty(ROWS, 64)
        for name, tensor in source.named_parameters():
            yield name, scratch.copy_(tensor)

    assert oracle(Pair(Holder(matrices("a", "b")), Holder(matrices("a", "b")), export, path=path)) == [path] * 3


def test_direct_replays_casts_and_never_calls_the_loader_again():
    pair = Pair(Holder(matrices("w")), Holder(matrices("w")), lambda source: (("w", w.bfloat16()) for w in [source.w]))
    assert oracle(pair) == ["direct"] * 3
    assert pair.engine.real_loads == 2  # the proof
    assert pair.flushes == [False, True, True, True]


def test_direct_reads_shareable_memory_in_place_and_stages_the_rest(monkeypatch):
    memory = shared_memory(CPU)
    block = memory.allocate(2 * ROWS * 64 * 4)
    a, b = bytes_at(block.address, block.nbytes, CPU).view(torch.float32).view(2, ROWS, 64)
    pair = Pair(Holder({"a": a, "b": b, **matrices("c")}), Holder(matrices("a", "b", "c")), path="direct")
    oracle(pair)
    staged, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda nbytes: (staged.append(nbytes), allocate(nbytes))[1])
    pair.sync()
    pair.source.b.data = b.clone()  # as after an offload
    assert oracle(pair) == ["direct"] * 3
    pair.source.a.data = b  # the same block, so the engine's head start reads the wrong part of it
    assert oracle(pair) == ["direct"] * 3
    assert staged == [2 * a.nbytes] + [4 * a.nbytes] * 6
    pair.sender = pair.connect(path="direct", verify_every=1)
    assert oracle(pair) == ["direct"] * 3  # a later proof does not count on the head start
    pair.sender.prepare()  # makes the engine unmap it
    memory.free(block)


@pytest.mark.parametrize("side", ["source", "engine"])
def test_a_changed_tensor_is_traced_and_proved_again(side):
    pair = Pair(Holder(matrices("w", dtype=torch.bfloat16)), Holder(matrices("w", dtype=torch.bfloat16)), path="direct")
    assert [pair.sync().proved for _ in range(2)] == [True, False]
    changed = getattr(pair, side).w
    changed.data = changed.data.float()
    assert pair.sync().proved
    assert oracle(pair) == ["direct"] * 3


def doubling(model, weights):
    copy_by_name(model, ((name, tensor * 2) for name, tensor in weights))


def rebinding(model, weights):
    copy_by_name(model, weights)
    model.derived = model.w.t().contiguous()


def peeking(model, weights):
    copy_by_name(model, ((name, tensor) for name, tensor in weights if tensor.abs().max().item() > 0))


def accumulating(model, weights):
    for _, tensor in weights:
        model.w.data += tensor


@pytest.mark.parametrize(
    ("loader", "export", "reason"),
    [
        (doubling, None, "w is loaded through aten.mul"),
        (accumulating, None, "w is loaded through aten.add_"),
        (rebinding, None, "binds new tensors to derived"),
        (peeking, None, "depend on the values of the weights"),
        (None, lambda source: (("w", w + w) for w in [source.w]), "exported through aten.add"),
        (
            None,
            lambda source: [("w", torch.ones(ROWS, 64))],
            "exported through a tensor that is not one of the weights",
        ),
    ],
)
def test_what_is_not_a_move_falls_back_with_its_reason(caplog, loader, export, reason):
    pair = Pair(Holder(matrices("w")), Holder(matrices("w"), loader), export)
    assert not hasattr(pair.engine, "derived")  # the dry run left no trace
    assert oracle(pair) == ["stream"] * 3
    (warning,) = [message for message in caplog.messages if "falling back from direct to stream" in message]
    assert reason in warning
    with pytest.raises(SyncError, match=f"direct cannot be used.*{reason}.*path=auto"):
        Pair(Holder(matrices("w")), Holder(matrices("w"), loader), export, path="direct")


def test_the_proof_catches_a_wrong_plan_and_ends_on_right_weights(caplog, monkeypatch):
    monkeypatch.setattr(CopyTables, "scatter", lambda *args: None)
    pair = Pair(Holder(matrices("w")), Holder(matrices("w")))
    assert oracle(pair) == ["stream"] * 3
    assert "the proof found a difference in w" in caplog.text
    with pytest.raises(SyncError, match=r"direct cannot be used.*proof"):
        Pair(Holder(matrices("w")), Holder(matrices("w")), path="direct").sync()


def test_verify_every_repeats_the_proof_and_catches_a_plan_that_goes_wrong_later(caplog, monkeypatch):
    pair = Pair(Holder(matrices("w")), Holder(matrices("w")), verify_every=2)
    assert [pair.sync().proved for _ in range(6)] == [True, False] * 3
    monkeypatch.setattr(CopyTables, "scatter", lambda *args: None)
    assert oracle(pair) == ["stream"] * 3
    assert "the proof found a difference in w; the syncs since the last proof may have been wrong" in caplog.text


def test_the_proof_logs_a_fingerprint_of_the_weights(caplog):
    oracle(Pair(Holder(matrices("w")), Holder(matrices("w")), verify_every=1))
    a, b, a_again = re.findall(r"\(weights (\w+)\)", caplog.text)
    assert a == a_again != b


def test_a_loader_that_writes_less_than_its_dry_run_is_an_error():
    def loader(model, weights):
        copy_by_name(model, [(name, tensor) for name, tensor in weights if tensor.is_meta or name == "a"])

    with pytest.raises(SyncError, match="does not write all of b"):
        Pair(Holder(matrices("a", "b")), Holder(matrices("a", "b"), loader)).sync()


@BOTH_PATHS
def test_sleep_saves_all_that_the_sync_does_not_overwrite_and_nothing_else(path):
    def loader(model, weights):
        for name, tensor in weights:
            getattr(model, name).data[:ROWS] = tensor

    engine = Holder({**matrices("w", "frozen"), **matrices("part", rows=2 * ROWS)}, loader)
    engine.scale, engine.tables = torch.randn(5), {"first": [torch.randn(3)]}
    extras = [engine.scale, engine.tables["first"][0]]
    before = copy.deepcopy(extras)
    pair = Pair(Holder(matrices("w", "part")), engine, path=path)
    assert pair.receiver.sleep_backup.nbytes == engine.frozen.nbytes + engine.part.nbytes + 4 * (5 + 3)
    pair.sleep_and_wake(*extras)
    torch.testing.assert_close(extras, before, rtol=0, atol=0)
    assert engine.w.isnan().all() and not engine.frozen.isnan().any()
    assert oracle(pair) == [path] * 3


def test_an_untraceable_trainer_streams_and_sleep_learns_from_the_first_sync(caplog):
    pair = Pair(Holder(matrices("w")), Holder(matrices("w")), trainer=NotDirect("it is exotic"))
    assert "it is exotic" in caplog.text
    assert pair.receiver.sleep_backup.nbytes == pair.engine.w.nbytes
    assert oracle(pair) == ["stream"] * 3
    assert pair.receiver.sleep_backup.nbytes == 0


@pytest.mark.parametrize(("sent", "missing"), [(["a"], "b"), ([], "a, b")])
def test_a_missing_tensor_is_named(sent, missing):
    pair = Pair(Holder(matrices("a", "b")), Holder(matrices("a", "b")), path="stream")
    with pytest.raises(SyncError, match=f"now lacks {missing}$"):
        pair.sender.sync([(name, getattr(pair.source, name)) for name in sent])


def test_an_empty_export_is_an_error():
    with pytest.raises(SyncError, match="exported no tensors"):
        Pair(Holder({}), Holder(matrices("w")))


def test_errors_at_either_end_reach_the_caller_and_the_next_sync_works():
    pair = Pair(Holder(matrices(*"abcdef")), Holder(matrices(*"abcdef")), path="stream", bucket_mb=TINY_MB)

    def failing_export():
        yield from list(pair.export())[:3]
        raise OSError("disk on fire")

    with pytest.raises(SyncError, match="rank 0: OSError: disk on fire"):
        pair.sender.sync(failing_export())
    with pytest.raises(SyncError, match=r"the engine failed: AttributeError.*'stranger'"):
        pair.sender.sync([("stranger", torch.ones(3)), *pair.export()])
    pair.engine.loader = lambda model, weights: next(iter(weights))
    with pytest.raises(SyncError, match="returned without reading b"):
        pair.sync()
    pair.engine.loader = copy_by_name
    assert oracle(pair) == ["stream"] * 3


@BOTH_PATHS
def test_no_descriptor_or_staging_memory_is_left(path):
    def mappings():
        return {found.addr for found in process.memory_maps(grouped=False) if "memfd:sglang_fast" in found.path}

    process = psutil.Process()
    of_other_tests = mappings()
    pair = Pair(Holder(matrices(*"abc")), Holder(matrices(*"abc")), path=path, bucket_mb=TINY_MB)
    pair.sync()
    gc.collect()
    descriptors = process.num_fds()
    for _ in range(20):
        pair.sync()
    assert process.num_fds() == descriptors
    assert mappings() <= of_other_tests


def test_a_nan_weight_on_an_untraced_stream_is_named_and_not_blamed_on_the_dry_run(caplog):
    weights = matrices("w", "sound", dtype=torch.bfloat16)
    weights["w"][3, 5] = torch.nan
    engine = Holder({name: torch.zeros_like(tensor) for name, tensor in weights.items()})
    assert Pair(Holder(weights), engine, trainer=NotDirect("merged LoRA")).sync().path == "stream"
    assert "put NaNs into the engine's w\n" in caplog.text
