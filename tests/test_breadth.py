"""`direct` has no code for any one model. These families are in both Megatron-Bridge and SGLang."""

import pytest
from harness.cluster import SMALL_BUCKET_MB, Serve, Train, cluster

pytestmark = [pytest.mark.stack, pytest.mark.long]

DENSE, MOE = (4, Train(tp=2, pp=2, etp=2), Serve(tp=4)), (4, Train(tp=2, pp=2, ep=2), Serve(tp=4, ep=2))
TIED = {"tie_word_embeddings": True}
SHARED = {
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}

# By model type: the tiny model to start from, what differs, and the layouts.
FAMILIES = {
    "llama": ("qwen3", {}, DENSE),
    "mistral": ("qwen3", {}, DENSE),
    "qwen2": ("qwen3", {}, DENSE),
    "qwen3": ("qwen3", {}, DENSE),
    "gemma": ("qwen3", TIED, DENSE),
    "qwen3_moe": ("qwen3-moe", {}, MOE),
    "olmoe": ("qwen3-moe", {"num_key_value_heads": 4}, MOE),
    "glm4_moe": ("qwen3", {**SHARED, "num_nextn_predict_layers": 0, "attention_bias": True, "use_qk_norm": True}, MOE),
    "glm4_moe_lite": ("deepseek-v3", {}, MOE),
    "deepseek_v2": ("deepseek-v3", {"topk_method": "greedy", "scoring_func": "softmax", "norm_topk_prob": False}, MOE),
    "deepseek_v3": ("deepseek-v3", {}, MOE),
    "minimax_m2": (
        "qwen3",
        {
            "num_experts_per_tok": 2,
            "num_local_experts": 8,
            "rotary_dim": 16,
            "use_routing_bias": True,
            "scoring_func": "sigmoid",
            "use_qk_norm": True,
        },
        MOE,
    ),
}
STREAMED = {"gemma": "is loaded through aten.add_"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_exact_on_its_path(checkpoints, family):
    base, changes, layout = FAMILIES[family]
    with cluster(checkpoints(base, model_type=family, **changes), *layout) as ranks:
        ranks.connect(bucket_mb=SMALL_BUCKET_MB)
        paths = {report.path for report in ranks.sync_a_b_a()}
        warnings = ranks.trainers[0].call("warnings")
    if family in STREAMED:
        assert paths == {"stream"} and STREAMED[family] in warnings[0]
    else:
        assert (paths, warnings) == ({"direct"}, [])
