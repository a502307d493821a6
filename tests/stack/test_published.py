"""The quirks of the published folders, without our patches and with them."""

import json

import pytest
from harness import published
from harness.processes import started

pytestmark = pytest.mark.stack


def test_moonlights_own_tokenizer_runs(tmp_path):
    published.moonlight(tmp_path)
    with started("cpu", "harness.verl_config.VerlConfig") as remote:
        assert remote.call("prompt_tokens", tmp_path, False)[:2] == (
            "TokenizersBackend",
            "DeepSeekContinuousTokenBuilder",
        )
        found = remote.call("prompt_tokens", tmp_path, True)
    assert found == ("TikTokenTokenizer", "ContinuousTokenBuilder", [507, ord("a")])


def test_an_fp8_deepseek_is_served_in_bf16_on_blackwell_too(tmp_path):
    published.deepseek_v3(tmp_path, num_hidden_layers=2)
    for file in tmp_path.glob("*.safetensors"):  # SGLang goes by the first expert that a header lists
        data = file.read_bytes()
        length = int.from_bytes(data[:8], "little")
        entries = json.loads(data[8 : 8 + length])
        weights_first = {name: entries[name] for name in sorted(entries, key=lambda name: "_scale_inv" in name)}
        header = json.dumps(weights_first, separators=(",", ":")).encode()
        file.write_bytes(data[:8] + header.ljust(length) + data[8 + length :])
    with started("cpu", "harness.verl_config.VerlConfig") as remote:
        assert remote.call("quantization_on_blackwell", tmp_path) is None
