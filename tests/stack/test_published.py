"""The quirks of the published folders, without our patches and with them."""

import pytest
from harness import published
from harness.cluster import Train
from harness.processes import started
from safetensors.torch import load_file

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


def test_a_checkpoint_of_an_fp8_deepseek_is_whole(tmp_path, checkpoints):
    def saved(name):
        remote.call("checkpoint", "save", tmp_path / name)
        return {key for file in (tmp_path / name).rglob("*.safetensors") for key in load_file(file)}

    published.deepseek_v3(tmp_path / "model")
    rank = "cpu", tmp_path / "model", Train(), 0, 1, tmp_path / "store", []
    with started("cpu", "harness.trainer_rank.MegatronRank", *rank, env={"RANK": "0", "WORLD_SIZE": "1"}) as remote:
        assert saved("stock") == set()
        remote.call("save_what_is_trained")
        assert saved("ours") == load_file(checkpoints("deepseek-v3")[0] / "model.safetensors").keys()
