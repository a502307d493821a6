"""LoRA merged in the copy: the kernel against PyTorch's own operations, and whole syncs of toy exports."""

import copy
import random
from unittest import mock

import pytest
import torch
from harness.kernels import RUNNERS, device_of, interpreter_on_new_numpy  # noqa: F401
from harness.toy import Holder, Pair

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels import merge_table, triton_merge
from verl_sglang_fast.kernels.merger import Merger, pytorch_adds_in_order
from verl_sglang_fast.kernels.pointers import PointerTable, bytes_at
from verl_sglang_fast.kernels.table import DTYPE_CODES
from verl_sglang_fast.layout.blocks import Rectangle
from verl_sglang_fast.layout.dtypes import dtype_name
from verl_sglang_fast.layout.merges import Product
from verl_sglang_fast.receiver import direct
from verl_sglang_fast.schedule.merge_tiles import MergeTile
from verl_sglang_fast.sender.direct import merging
from verl_sglang_fast.transport.ipc import shared_memory

CPU = torch.device("cpu")


def merged(base, left, right, scale=0.3):
    return (base.float() + scale * (left.float() @ right.float())).to(base.dtype)


def table_for(base, left, right, target, rows, columns, wire):
    """For those rows and columns, with the factors end to end."""
    tile = MergeTile(Rectangle(0, 0, 0, *base.shape, 0, *base.stride()), "", dtype_name(base.dtype), 0, left.numel())
    written = Rectangle(0, 0, 0, *base.shape, 0, *(step * target.itemsize for step in target.stride()))
    product = Product(*left.shape, right.shape[1], [], [], 0.3)
    casts = [DTYPE_CODES.index(dtype) for dtype in (wire, target.dtype)]
    return merge_table.from_rows([merge_table.make_row(tile, product, 0, 0, written.part(rows, columns), casts)])


@pytest.mark.parametrize("runner", RUNNERS)
def test_any_part_of_a_merge_has_the_bits_of_the_whole(runner):
    device = device_of(runner)
    # The interpreter truncates to bf16 where a GPU rounds.
    narrow = torch.float16 if runner == "interpreted" else torch.bfloat16
    for seed in range({"twin": 100, "interpreted": 12, "kernel": 12}[runner]):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        height, rank, width = draw.choice([48, 130, 1100]), draw.choice([4, 32, 40]), draw.choice([100, 144, 256])
        base = torch.randn(height, width, device=device).to(narrow)
        left, right = (torch.randn(shape, device=device).to(narrow) for shape in ((height, rank), (rank, width)))
        if runner == "interpreted":  # it adds up in NumPy's order, so the sums must be exact
            left, right = left.round(), right.round()
        target = torch.zeros(height, width, device=device, dtype=draw.choice([narrow, narrow, torch.float32]))
        if draw.random() < 0.25:
            target = target.T.contiguous().T
        rows = range(draw.choice([0, 17]), draw.choice([18, height]))
        columns = range(draw.choice([0, 0, 16, 5]), draw.choice([96, width]))
        table = table_for(base, left, right, target, rows, columns, narrow)
        merger = Merger(merge_table.load_table(table.tobytes()), device)
        if runner == "interpreted":
            merger._launches = triton_merge.prepare_launches(table, device)
        factors = torch.cat([left.view(-1), right.view(-1)]).float()
        merger.run(PointerTable.of([base], device), PointerTable.of([target], device), factors)
        expected = torch.zeros_like(target)
        part = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        expected[part] = merged(base, left, right)[part]
        assert target.equal(expected), seed


def one_row():
    base, left, right = torch.ones(8, 8), torch.ones(8, 2), torch.ones(2, 8)
    return table_for(base, left, right, base, range(8), range(8), torch.float32)


@pytest.mark.parametrize(
    ("sizes", "verb"), [((255, 256, 32), "read"), ((256, 255, 32), "write"), ((256, 256, 31), "read")]
)
def test_a_row_that_leaves_its_tensors_is_not_run(sizes, verb):
    source, target = (PointerTable([0], [size], CPU) for size in sizes[:2])
    with pytest.raises(SyncError, match=f"would {verb} outside"):
        Merger(one_row(), CPU).run(source, target, torch.zeros(sizes[2]))


@pytest.mark.parametrize(
    ("column", "value"), [(merge_table.LEFT, -1), (merge_table.RANK, 0), (merge_table.RIGHT, 1 << 62)]
)
def test_an_engine_refuses_a_table_with_a_value_out_of_range(column, value):
    table = one_row()
    table[0, column] = value
    with pytest.raises(SyncError, match="out of range"):
        merge_table.load_table(table.tobytes())


def adapted(shared=(), dtype=torch.bfloat16):
    """Two experts that share an adapter, whose B is zero as at the start of training."""
    tensors = {
        "experts": torch.randn(2, 144, 100),
        "b": torch.zeros(144, 8),
        "a": torch.randn(8, 100),
        "norm": torch.ones(9),
    }
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    for name in shared:
        block = shared_memory(CPU).allocate(tensors[name].nbytes)
        place = bytes_at(block.address, block.nbytes, CPU).view(dtype)
        tensors[name] = place.view_as(tensors[name]).copy_(tensors[name])
    return Holder(tensors)


def whole(model):
    yield "w", torch.stack([merged(expert, model.b, model.a) for expert in model.experts])
    yield "norm", model.norm


def in_halves(model):
    halves = [
        merged(*pair, model.a)
        for expert in model.experts
        for pair in zip(expert.chunk(2), model.b.chunk(2), strict=True)
    ]
    yield "w", torch.stack(halves).view(2, 144, 100)


def interleaved(model):
    """As attention's heads are."""
    rows = torch.arange(144).view(4, 3, 12).transpose(0, 1).reshape(-1)
    yield "w", torch.stack([merged(expert[rows], model.b[rows], model.a) for expert in model.experts])


def transposed(model):
    yield (
        "w",
        torch.stack([merged(expert.T, model.a.T.contiguous(), model.b.T.contiguous()).T for expert in model.experts]),
    )


def transposing_loader(model, weights):
    for name, tensor in weights:
        getattr(model, name).data.copy_(tensor.transpose(1, 2).reshape(2, 144, 100) if name == "w" else tensor)


def synced(source, export, loader=None, dtype=torch.bfloat16, **options):
    """Returns the paths of three syncs, each of which must equal a plain load."""
    shapes = {name: tensor.shape for name, tensor in export(source)}
    engine = Holder({name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}, loader)
    pair, paths = Pair(source, engine, export, **options), []
    for _ in range(3):
        fresh = copy.deepcopy(engine)
        fresh.load_weights(export(source))
        pair.sleep_and_wake()
        paths.append(pair.sync().path)
        torch.testing.assert_close(engine.state_dict(), fresh.state_dict(), rtol=0, atol=0)
        for parameter in source.parameters():
            parameter.data.normal_()
    return paths


@pytest.mark.parametrize(
    "shared", [(), ("experts",), ("experts", "a", "b")], ids=["staged", "in place", "by the engine alone"]
)
@pytest.mark.parametrize("export", [whole, in_halves, interleaved, transposed])
def test_direct_merges_whatever_the_export_and_the_loader_move(export, shared):
    for seed in range(4):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        source = adapted(shared, draw.choice([torch.bfloat16, torch.float16]))
        loader, dtype = draw.choice([None, transposing_loader]), draw.choice([torch.bfloat16, torch.float32])
        assert synced(source, export, loader, dtype, bucket_mb=draw.choice([1 / 64, 1])) == ["direct"] * 3


def test_an_engine_that_can_read_the_adapter_needs_no_memory_from_the_trainer():
    source = adapted(("experts", "a", "b"))
    engine = Holder({"w": torch.zeros_like(source.experts)})
    pair = Pair(source, engine, in_halves, path="direct")
    pair.sync()
    with mock.patch.object(shared_memory(CPU), "allocate", side_effect=AssertionError):
        pair.sync()
    source.b.data = torch.ones_like(source.b)  # the engine's early start reads the old one
    pair.sync()
    assert engine.w.equal(dict(in_halves(source))["w"])


@pytest.mark.parametrize(("most", "releases"), [(1 << 20, 0), (1 << 10, 1)])
def test_an_engine_gives_back_the_memory_of_large_factors(monkeypatch, most, releases):
    source = adapted(("experts", "a", "b"))
    pair = Pair(source, Holder({"w": torch.zeros_like(source.experts)}), in_halves, path="direct")
    pair.sync()
    monkeypatch.setattr(direct, "_MOST_LEFT_CACHED", most)
    with mock.patch.object(direct, "release_cached_memory") as release:
        pair.sync()
    assert release.call_count == releases


def in_bf16(model):
    yield "w", model.experts[0] + model.b @ model.a


def scaled_twice(model):
    yield "w", (model.experts[0].float() + 0.3 * (0.7 * (model.b.float() @ model.a.float()))).bfloat16()


def product_changed(model):
    product = model.b.float() @ model.a.float()
    product[0] = 1
    yield "w", (model.experts[0].float() + product).bfloat16()


def merged_twice(model):
    yield "w", merged(merged(model.experts[0], model.b, model.a), model.b, model.a)


def base_changed(model):
    yield "w", merged(model.experts[0] + 1, model.b, model.a)


def factor_changed(model):
    yield "w", merged(model.experts[0], model.b.float() + 1, model.a)


@pytest.mark.parametrize("export", [in_bf16, scaled_twice, product_changed, merged_twice, base_changed, factor_changed])
def test_other_arithmetic_takes_stream_without_a_proof(export, caplog):
    assert synced(adapted(), export) == ["stream"] * 3
    assert "falling back" in caplog.text and "the proof" not in caplog.text


def test_a_library_that_adds_up_in_another_order_takes_stream(monkeypatch, caplog):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: left.double().mm(right.double()).float())
    assert not pytorch_adds_in_order(144, 8, 100, CPU)
    monkeypatch.undo()
    monkeypatch.setattr(merging, "pytorch_adds_in_order", lambda *_: False)
    assert synced(adapted(), whole) == ["stream"] * 3
    assert "LoRA of rank 8 on a weight of 144 x 100" in caplog.text


@pytest.mark.gpu
def test_cublas_adds_up_in_order_for_all_but_small_weights_and_tf32(monkeypatch):
    device = torch.device("cuda:0")
    assert all(pytorch_adds_in_order(1408, rank, 2048, device) for rank in (8, 16, 32, 64, 128))
    assert not pytorch_adds_in_order(128, 16, 896, device)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert not pytorch_adds_in_order(1408, 32, 2048, device)


def test_the_proof_finds_a_wrong_factor_although_b_is_zero(monkeypatch, caplog):
    plan = merging.Factors.__init__

    def swapping(factors, *args):
        plan(factors, *args)
        factors._own._table[:, 3] = factors._own._table[::-1, 3] // 2

    monkeypatch.setattr(merging.Factors, "__init__", swapping)
    assert synced(adapted(), whole) == ["stream"] * 3
    assert "the proof found a difference in w" in caplog.text
