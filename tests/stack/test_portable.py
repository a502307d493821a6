"""The oracle runs on the portable stack, which therefore must not forgive what a GPU would refuse."""

import pytest
from harness.processes import RemoteError, started

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def loaders():
    with started("cpu", "harness.sglang_loaders.Loaders") as remote:
        yield remote


@pytest.mark.parametrize("kind", ["linear", "convolution", "vector"])
def test_sglang_does_not_pad_a_short_tensor(loaders, kind):
    assert loaders.call(kind, 12) == 1
    with pytest.raises(RemoteError, match=r"exceeds dimension size|must match the existing size"):
        loaders.call(kind, 6)
