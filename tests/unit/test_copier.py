"""The Triton kernel and its plain-PyTorch twin, against `Tensor.copy_`."""

import pytest
import torch
from harness.kernels import RUNNERS, device_of, interpreter_on_new_numpy  # noqa: F401
from harness.strategies import views
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.kernels.checksum import checksums
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import load_table, make_table
from verl_sglang_fast.kernels.triton_checksum import weighted_sums
from verl_sglang_fast.kernels.triton_copy import prepare_launches
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.schedule.planner import Copy

CPU = torch.device("cpu")
PLAIN = [(name,) * 3 for name in ("uint8", "bfloat16", "float32", "int64")]
WIDENING = [("bfloat16", "bfloat16", "float32")]
ROUNDING = [("float32", "bfloat16", "float32"), ("float32", "float16", "float16"), ("bfloat16", "bfloat16", "float16")]


def random_tensor(count, name, device, any_bits):
    dtype = dtype_named(name)
    if any_bits:  # NaN payloads must survive a plain copy
        return torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)
    return torch.randn(count, device=device).to(dtype)


def check(runner, source, target, source_view, target_view, dtypes):
    expected = target.clone()
    expected.as_strided(target_view.shape, target_view.stride(), target_view.storage_offset()).copy_(
        source_view.to(dtype_named(dtypes[1]))
    )
    dims = zip(source_view.shape, target_view.stride(), source_view.stride(), strict=True)
    move = make_move(target_view.storage_offset(), source_view.storage_offset() - source.storage_offset(), dims)
    table = load_table(make_table([Copy(1, 0, move, dtypes)]).tobytes())
    sources, targets = PointerTable.of([source], source.device), PointerTable.of([source, target], source.device)
    if runner == "interpreted":
        for launch in prepare_launches(table, CPU):
            launch.run(sources.on_device, targets.on_device)
    else:
        Copier(table, source.device).run(sources, targets)
    assert torch.equal(target.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("runner", RUNNERS)
@settings(max_examples=60)
@given(data=st.data())
def test_any_strided_copy(runner, data):
    torch.manual_seed(0)
    # Triton's interpreter truncates where the hardware rounds.
    dtypes = data.draw(st.sampled_from(PLAIN + WIDENING + ([] if runner == "interpreted" else ROUNDING)))
    source, target = (random_tensor(240, dtypes[end], device_of(runner), dtypes in PLAIN) for end in (0, 2))
    source_view = data.draw(views(source))
    order = data.draw(st.permutations(range(source_view.dim())))
    packed = target[240 - source_view.numel() :].view([source_view.shape[axis] for axis in order])
    check(runner, source, target, source_view, packed.permute([order.index(axis) for axis in sorted(order)]), dtypes)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("misaligned_by", [0, 1])
@pytest.mark.parametrize(
    "pick",
    [
        lambda t: t,
        lambda t: t[:, :, 64:192],
        lambda t: t[1:, 8:80, 8:],
        lambda t: t[:, :64].mT,
        lambda t: t[:, :64, 8:].mT,
    ],
    ids=["whole", "columns", "box", "transposed", "transposed in tiles"],
)
def test_copies_that_span_several_tasks(runner, misaligned_by, pick):
    torch.manual_seed(0)
    count = 3 * 100 * 264
    source = random_tensor(count + 1, "bfloat16", device_of(runner), True)[misaligned_by:][:count]
    target = random_tensor(count + 16, "bfloat16", device_of(runner), True)
    view = pick(source.view(3, 100, 264))
    check(runner, source, target, view, target[8 : 8 + view.numel()].view(view.shape), ("bfloat16",) * 3)


@pytest.mark.gpu
def test_a_tensor_of_more_than_four_gigabytes():
    source = random_tensor(5 << 29, "bfloat16", torch.device("cuda:0"), True)
    target = torch.zeros_like(source)
    check("kernel", source, target, source, target, ("bfloat16",) * 3)


@pytest.mark.parametrize(("here", "there", "verb"), [(1, 0, "write"), (0, 1, "read")])
def test_a_copy_outside_its_tensor_is_refused(here, there, verb):
    source, target = torch.ones(8), torch.zeros(8)
    table = make_table([Copy(0, 0, make_move(here, there, [(8, 1, 1)]), ("float32",) * 3)])
    with pytest.raises(SyncError, match=f"would {verb} outside"):
        Copier(table, CPU).run(PointerTable.of([source], CPU), PointerTable.of([target], CPU))
    assert not target.any()


@given(st.integers(2, 500), st.data())
def test_checksums_see_one_bit_a_swap_and_a_change_of_sign(count, data):
    tensor = torch.arange(1, count + 1, dtype=torch.int16)
    first, second = data.draw(st.lists(st.integers(0, count - 1), min_size=2, max_size=2, unique=True))
    flipped, swapped = tensor.clone(), tensor.clone()
    flipped[first] ^= 1 << data.draw(st.integers(0, 14))
    swapped[[first, second]] = tensor[[second, first]]
    digests = checksums({"a": tensor, "same": tensor.clone(), "b": flipped, "c": swapped, "d": tensor | -32768})
    assert digests["a"] == digests["same"]
    assert len(set(digests.values())) == 4


def test_checksums_are_those_of_the_last_release():
    assert checksums({"a": torch.arange(1000, dtype=torch.int32)})["a"].hex() == "7923cf5bde367452a45b83125b4f3bd2"


@pytest.mark.parametrize("runner", RUNNERS[1:])
@pytest.mark.parametrize("count", [1, 4096, 5000, 3 * 5000 + 7])
def test_the_checksums_kernel_has_the_sums_of_its_twin(runner, count):
    device, generator = device_of(runner), torch.Generator().manual_seed(count)
    words = torch.randint(-(1 << 31), 1 << 31, (count + 1,), dtype=torch.int32, generator=generator).to(device)[1:]
    weights = torch.randint(-(1 << 62), 1 << 62, (5000,), generator=generator).to(device)
    expected = [int((chunk * weights[: len(chunk)]).sum()) for chunk in words.split(5000)]
    assert weighted_sums(words, weights, 5000).tolist() == expected


@pytest.mark.gpu
def test_checksums_are_the_same_on_the_gpu():
    tensors = {str(count): torch.randn(count).bfloat16() for count in (0, 2, 999, 1 << 23, (1 << 24) + 2)}
    assert checksums({name: tensor.cuda() for name, tensor in tensors.items()}) == checksums(tensors)
