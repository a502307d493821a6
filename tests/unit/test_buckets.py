"""What goes into a stream's buckets is what the loader gets."""

from types import SimpleNamespace

import pytest
import torch
from harness.toy import Holder, Pair
from hypothesis import example, given
from hypothesis import strategies as st

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.receiver.stream import load_stream
from verl_sglang_fast.transport.messages import Bucket, EndStream, Run

SHAPES = st.sampled_from([(), (0, 4), (3,), (5, 7), (7, 5), (64, 16), (70, 64)])
DTYPES = st.sampled_from([torch.uint8, torch.bfloat16, torch.float16, torch.float32, torch.int64])


@given(st.lists(st.tuples(SHAPES, DTYPES, st.integers(1, 6)), min_size=1, max_size=8))
@example([((5, 7), torch.bfloat16, 2), ((5, 7), torch.float16, 2), ((7, 5), torch.float16, 2)])
def test_runs_of_like_tensors_arrive_whole_in_order_and_aligned(runs):
    torch.manual_seed(0)
    tensors = [torch.randint(100, shape).to(dtype) for shape, dtype, count in runs for _ in range(count)]
    sent = {f"w{number}": tensor for number, tensor in enumerate(tensors)}
    engine, arrived = Holder({"unused": torch.zeros(1)}, lambda model, weights: None), {}
    pair = Pair(Holder({"w0": torch.zeros(1)}), engine, path="stream", bucket_mb=1 / 64)
    # A dry run follows the sync, since the export has changed.
    engine.loader = lambda model, weights: arrived.update(pair for pair in weights if not pair[1].is_meta)
    pair.sender.stream(sent.items())
    assert list(arrived) == list(sent)
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 64 == 0 for tensor in arrived.values())


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([], "names do not match"),
        ([Run((0,), "uint8", 0, 0, 1 << 60)], "names do not match"),
        ([Run((4,), "uint8", 0, 256, 3), Run((4,), "uint8", 0, 256, -1)], "names do not match"),
        ([Run((4,), "uint8", 0, 1 << 20, 2)], "out of bounds"),
        ([Run((300,), "uint8", 0, 256, 2)], "out of bounds"),
        ([Run((4,), "load", 0, 256, 2)], "not a data type"),
    ],
)
def test_a_bucket_that_misdescribes_its_slot_reaches_no_loader(runs, message):
    messages, loaded = iter([Bucket(0, 512, ["a", "b"], runs), EndStream()]), []
    channel = SimpleNamespace(receive=lambda: next(messages), send=lambda message: None)
    with pytest.raises((SyncError, RuntimeError, ValueError), match=message):
        load_stream(loaded.extend, channel, [torch.zeros(1024, dtype=torch.uint8)], torch.device("cpu"))
    assert not loaded
