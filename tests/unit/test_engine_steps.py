"""What an engine computes from its weights, back ends that rearrange them, and FP8 scales, on toy models."""

from types import SimpleNamespace

import pytest
import torch
from harness.toy import Holder, Pair, copy_by_name
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from verl.utils.kernel.fp8_kernel import _scaled_fp8_blockwise_pytorch

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.receiver.rearranging import watch_back_ends


def syncs_of(pair):
    """Each gives the trainer new weights first."""
    for _ in range(3):
        for parameter in pair.source.parameters():
            parameter.data.normal_()
        pair.sleep_and_wake()
        yield pair.sync()


class Deriving(Holder):
    def __init__(self, derive):
        super().__init__({"w": torch.zeros(4, 6)}, lambda model, weights: (copy_by_name(model, weights), self.after()))
        self.derive, self.derived = derive, torch.ones(4, 6)

    def after(self):
        self.post_load_weights()

    def post_load_weights(self):
        self.derive(self)


def in_place(model):
    model.derived.copy_(model.w * model.w)


def rebinding(model):
    model.derived = model.w * model.w


@pytest.mark.parametrize("derive", [in_place, rebinding])
def test_a_derived_tensor_is_computed_after_the_copies_into_its_old_memory(derive):
    pair = Pair(Holder({"w": torch.zeros(4, 6)}), Deriving(derive), path="direct")
    address = pair.engine.derived.data_ptr()
    for _ in syncs_of(pair):
        assert torch.equal(pair.engine.derived, pair.source.w**2) and pair.engine.derived.data_ptr() == address


def test_a_step_that_reads_its_own_last_result_is_not_repeated():
    engine = Deriving(lambda model: model.derived.mul_(model.w))
    assert Pair(Holder({"w": torch.ones(4, 6)}), engine).sync().path == "stream"


def flipped(layer):
    layer.w.data.copy_(layer.w.data.flip(0))


def replaced(layer):
    layer.w = nn.Parameter(layer.w.data.t().contiguous(), requires_grad=False)


def packed(layer):
    layer.w.data = layer.w.data.flip(1).view(torch.int64).clone()


def shrunk(layer):
    layer.w.data = layer.w.data.half()


def with_a_block_size(layer):
    flipped(layer)
    layer.block_size = [128, 128]


def with_a_list_of_tensors(layer):
    flipped(layer)
    layer.sums = [layer.w.sum() * 0]


def with_a_helper(layer):
    flipped(layer)
    layer.helper = SimpleNamespace(total=layer.w.sum())


def launched(process, values):
    layer = Holder({"w": values.clone()})
    layer.quant_method = SimpleNamespace(process_weights_after_loading=process)
    watch_back_ends(layer)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


@pytest.mark.parametrize("path", ["direct", "stream"])
@pytest.mark.parametrize("process", [flipped, replaced, packed, with_a_block_size])
def test_a_rearranged_layer_ends_up_as_after_a_launch_and_does_not_move(process, path):
    pair = Pair(Holder({"w": torch.zeros(4, 6)}), launched(process, torch.zeros(4, 6)), path=path)
    address = pair.engine.w.data_ptr()
    for report in syncs_of(pair):
        assert report.path == path
        assert torch.equal(pair.engine.w, launched(process, pair.source.w).w) and pair.engine.w.data_ptr() == address


@pytest.mark.parametrize("path", ["direct", "stream"])
def test_a_weight_that_is_replaced_after_the_launch_is_freed_and_its_successor_synced(path):
    """As a draft model's embedding is, by the target's."""
    engine = launched(lambda layer: None, torch.zeros(4, 6))
    first = StorageWeakRef(engine.w.untyped_storage())
    engine.w = torch.nn.Parameter(torch.zeros(4, 6), requires_grad=False)
    assert first.expired()
    pair = Pair(Holder({"w": torch.zeros(4, 6)}), engine, path=path)
    for report in syncs_of(pair):
        assert report.path == path and torch.equal(engine.w, pair.source.w)


@pytest.mark.parametrize(
    ("process", "reason"),
    [
        (shrunk, "cannot share their memory"),
        (with_a_helper, "makes a new helper"),
        (with_a_list_of_tensors, "new sums"),
    ],
)
def test_a_back_end_that_cannot_be_repeated_is_refused(process, reason):
    with pytest.raises(SyncError, match=reason):
        Pair(Holder({"w": torch.zeros(4, 6)}), launched(process, torch.zeros(4, 6))).sync()


def quantize(matrix):
    codes, scales = _scaled_fp8_blockwise_pytorch(matrix, [128, 128])
    return codes, scales.reshape(scales.shape[:2])


def in_fp8(loader, rows=256):
    source = Holder({"w": torch.zeros(256, 128, dtype=torch.bfloat16), "plain": torch.zeros(4, 4)})
    codes, scales = torch.zeros(rows, 128, dtype=torch.float8_e4m3fn), torch.zeros(rows // 128, 1)
    engine = Holder({"w": codes, "w_scale_inv": scales, "plain": torch.zeros(4, 4)}, loader)
    return Pair(source, engine, quantizer=SimpleNamespace(dtype=torch.bfloat16, quantize=quantize), path="direct")


def asking_for_everything(model, weights):
    weights = dict(weights)
    copy_by_name(model, weights.items())
    assert len(weights) == 3


@pytest.mark.parametrize("loader", [copy_by_name, asking_for_everything])
def test_only_what_the_engine_holds_in_fp8_is_quantized(loader):
    pair = in_fp8(loader)
    for _ in syncs_of(pair):
        codes, scales = quantize(pair.source.w)
        assert torch.equal(pair.engine.w.view(torch.uint8), codes.view(torch.uint8))
        assert torch.equal(pair.engine.w_scale_inv, scales) and torch.equal(pair.engine.plain, pair.source.plain)


def taking(codes, scales):
    def loader(model, weights):
        for name, tensor in weights:
            if rows := {"w": codes, "w_scale_inv": scales, "plain": slice(None)}[name]:
                getattr(model, name).data.copy_(tensor[rows])

    return loader


@pytest.mark.parametrize(
    ("codes", "scales", "reason"),
    [
        (slice(128, 256), slice(0, 1), "does not keep the FP8 blocks of w together"),
        (slice(64, 192), slice(0, 1), "does not keep the FP8 blocks of w together"),
        (slice(0, 128), None, "drops the FP8 scales of w"),
    ],
)
def test_codes_that_would_lose_their_scales_are_refused(codes, scales, reason):
    with pytest.raises(SyncError, match=reason):
        in_fp8(taking(codes, scales), rows=128)
