"""The server arguments of SGLang 0.4."""

from verl_sglang_fast.glue.sglang.arguments import with_our_server_args
from verl_sglang_fast.glue.sglang.v04.features import HAS_FUSION_SWITCH, HAS_LOADER_HOOK


def with_our_arguments(given: dict[str, object]) -> dict[str, object]:
    """With ours added, as far as this SGLang takes them. `patches` stands in for the rest."""
    arguments = with_our_server_args({name: value for name, value in given.items() if value is not None})
    if not HAS_LOADER_HOOK:
        del arguments["custom_weight_loader"]
    if not HAS_FUSION_SWITCH:
        del arguments["disable_shared_experts_fusion"]
    return arguments
