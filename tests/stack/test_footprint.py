"""The size of an engine, from SGLang's own model and pool code. test_releases.py holds other releases to it too."""

import pytest
from harness.processes import started

pytestmark = pytest.mark.stack

MLA_TOKEN = 2 * (512 + 64) * 2  # layers x (latent + rotary) x bf16
GQA_TOKEN = 2 * 2 * 2 * 128  # layers x (key, value) x this rank's heads x their width, in FP8


@pytest.fixture(scope="module")
def footprints():
    with started("cpu", "harness.footprints.Footprints") as remote:
        yield remote


@pytest.mark.parametrize(
    ("name", "arguments", "mib", "token_bytes", "attention_size"),
    [
        ("Moonlight-16B", {"tp_size": 4}, 645, MLA_TOKEN, 4),
        ("Qwen3-30B-A3B", {"tp_size": 2, "kv_cache_dtype": "fp8_e4m3"}, 1782, GQA_TOKEN, 2),
        ("Moonlight-16B", {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}, 819, MLA_TOKEN, 2),
    ],
    ids=["MLA", "GQA in FP8", "DP attention"],
)
def test_weights_and_cache(footprints, tmp_path, name, arguments, mib, token_bytes, attention_size):
    found = footprints.call("measure", tmp_path, name, arguments)
    assert found.weights / 2**20 == pytest.approx(mib, rel=0.01)
    assert (found.token_bytes, found.attention_size, found.plain_cache) == (token_bytes, attention_size, True)
