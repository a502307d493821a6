"""Tiles, and the kernel that quantizes them, against verl's quantizer on the whole tensor."""

import random
from types import SimpleNamespace

import pytest
import torch
from harness.kernels import RUNNERS, device_of, interpreter_on_new_numpy  # noqa: F401
from verl.utils.kernel import fp8_kernel

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels import quantize_table, triton_quantize
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import make_table
from verl_sglang_fast.layout.blocks import scale_shape
from verl_sglang_fast.layout.dtypes import dtype_name
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.moves import make_move, row_major, take
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import source_names
from verl_sglang_fast.schedule.planner import Copy
from verl_sglang_fast.schedule.tiles import find_tiles
from verl_sglang_fast.sender.direct.quantizing import CodeReader, SplitBlocks

ALONE = SimpleNamespace(any_rank=lambda flags: flags, all_reduce_maxima=lambda values: values)


def by_verl(runner, tensor):
    quantize = fp8_kernel._scaled_fp8_blockwise_pytorch if runner == "twin" else fp8_kernel.scaled_fp8_blockwise_triton
    codes, scales = zip(*(quantize(matrix.bfloat16(), [128, 128]) for matrix in tensor), strict=True)
    return torch.stack(codes), torch.stack(scales).view(scale_shape(tensor.shape))


def cuts(draw, size):
    inside = draw.sample([64, 100, 128, 192, 256], draw.randrange(3))
    ends = sorted({0, size, *(end for end in inside if end < size)})
    return list(map(slice, ends, ends[1:]))


def shards_of(draw, tensor):
    """Each lies in memory of its own, and some are transposed there."""
    shards, pieces = [], []
    for rows in cuts(draw, tensor.shape[1]):
        for columns in cuts(draw, tensor.shape[2]):
            view = tensor[:, rows, columns]
            shard = (
                view.mT.contiguous().mT if draw.random() < 0.2 else view.clone(memory_format=torch.contiguous_format)
            )
            move = make_move(view.storage_offset(), 0, zip(view.shape, view.stride(), shard.stride(), strict=True))
            pieces.append(Piece(Ref(str(len(shards)), (dtype_name(tensor.dtype),)), move))
            shards.append(shard)
    return shards, pieces


def by_us(runner, draw, tensor, monkeypatch):
    device, spec = tensor.device, Spec.of("w", tensor)
    shards, pieces = shards_of(draw, tensor)
    tiles = find_tiles({"w": pieces}, [spec], {"w"}, "bfloat16")
    reader = CodeReader(tiles, list(map(str, range(len(shards)))), device)
    if runner == "interpreted":
        twin = reader.copier

        def interpreted(table, device):
            copier = twin(table, device)
            copier._launches = triton_quantize.prepare_launches(table, device)
            return copier

        monkeypatch.setattr(reader, "copier", interpreted)
    sources, copies = PointerTable.of(shards, device), []
    SplitBlocks(ALONE, reader, device).find_maxima(sources)
    for origin, move in tiles.held["w"]:
        source, cut = source_names(tiles.held).index(origin.tensor), draw.choice([0, 16, 1, 5000]) % move.numel
        parts = [*take(move, 0, cut), *take(move, cut, move.numel)] if cut else [move]  # as a round may end anywhere
        copies += [Copy(0, source, part, ("float8_e4m3fn",) * 3) for part in parts]
    codes = torch.full(tensor.shape, 0xFF, dtype=torch.uint8, device=device)
    reader.copier(reader.translate(make_table(copies)), device).run(sources, PointerTable.of([codes], device))
    scales = torch.full(scale_shape(tensor.shape), torch.nan, device=device)
    for _, (here, there, dims) in tiles.held["w_scale_inv"]:
        counts, heres, theres = zip(*dims, strict=True) if dims else ((), (), ())
        scales.as_strided(counts, heres, here).copy_(reader.notes.scales.as_strided(counts, theres, there))
    return codes, scales


@pytest.mark.parametrize("runner", RUNNERS)
def test_codes_and_scales_are_verls_however_the_tensor_is_sharded(runner, monkeypatch):
    for seed in range({"twin": 150, "interpreted": 12, "kernel": 150}[runner]):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        shape = draw.choice([1, 2]), draw.choice([1, 128, 200, 384]), draw.choice([7, 128, 144, 256, 300])
        tensor = torch.randn(shape) * 10 ** torch.empty(shape[1], 1).uniform_(-12, 3)
        if draw.random() < 0.3:
            tensor[:, :128, :128] = 0
        if runner == "interpreted":  # it truncates where a GPU rounds
            tensor = tensor.bfloat16()
        tensor = tensor.to(device_of(runner), draw.choice([torch.bfloat16, torch.float32]))
        tensor = tensor.as_strided(shape, row_major(shape))
        (codes, scales), (verls_codes, verls_scales) = by_us(runner, draw, tensor, monkeypatch), by_verl(runner, tensor)
        assert scales.equal(verls_scales) and codes.equal(verls_codes.view(torch.uint8)), seed


def one_block():
    held = {"w": [Piece(Ref("a", ("bfloat16",)), make_move(0, 0, [(128 * 128, 1, 1)]))]}
    reader = CodeReader(find_tiles(held, [Spec("w", (128, 128), "bfloat16")], {"w"}, "bfloat16"), ["a"], device_of(""))
    return reader, reader.translate(make_table([Copy(0, 0, held["w"][0].move, ("float8_e4m3fn",) * 3)]))


@pytest.mark.parametrize(
    ("sizes", "verb"), [((2 * 128 * 128 - 1, 128 * 128), "read"), ((2 * 128 * 128, 16383), "write")]
)
def test_a_row_that_leaves_its_tensors_is_not_run(sizes, verb):
    reader, table = one_block()
    with pytest.raises(SyncError, match=f"would {verb} outside"):
        reader.copier(table, device_of("")).run(*(PointerTable([0], [size], device_of("")) for size in sizes))


@pytest.mark.parametrize(("column", "value"), [(quantize_table.MODE, 3), (quantize_table.FIRST_SCALE, -1), (14, 0)])
def test_an_engine_refuses_a_table_with_a_value_out_of_range(column, value):
    _, table = one_block()
    assert (quantize_table.load_table(table.tobytes()) == table).all()
    table[0, column] = value
    with pytest.raises(SyncError, match="out of range"):
        quantize_table.load_table(table.tobytes())
