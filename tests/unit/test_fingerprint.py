import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from verl_sglang_fast.kernels.fingerprint import fingerprint


def of(tensor):
    return int(fingerprint(tensor.untyped_storage()))


@given(st.binary(min_size=1, max_size=100), st.data())
def test_any_flipped_bit_changes_it(data, draw):
    raw = torch.tensor(list(data), dtype=torch.uint8)
    before = of(raw)
    raw[draw.draw(st.integers(0, len(data) - 1))] ^= 1 << draw.draw(st.integers(0, 7))
    assert of(raw) != before


@pytest.mark.parametrize("change", [torch.neg, lambda rows: rows.flip(0), lambda rows: rows * 2])
def test_changes_that_a_plain_sum_would_miss_change_it(change):
    rows = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0)).double()
    assert of(change(rows)) != of(rows) == of(rows.clone())


@pytest.mark.gpu
@pytest.mark.parametrize("nbytes", [3, 8, 65541, 1 << 26])
def test_the_kernel_equals_its_twin(nbytes):
    raw = torch.randint(256, (nbytes,), dtype=torch.uint8)
    assert of(raw.cuda()) == of(raw)
