"""Let Megatron resume PyTorch's Adam, to which it falls back without Transformer Engine and Apex."""

from __future__ import annotations

from typing import Any

from verl_sglang_fast.import_hooks import after_import


@after_import("megatron.core.optimizer.distrib_optimizer")
def _state_before_the_first_step(module: Any) -> None:
    """To load a checkpoint, Megatron asks a fresh optimizer for its step count, and this one has none yet."""
    torch = module.torch
    describe = module.DistributedOptimizer.state_dict

    def state_dict(distributed: Any) -> Any:
        adam = distributed.optimizer
        if not module.HAVE_APEX_OR_TE and not adam.state:
            for shard in (shard for group in adam.param_groups for shard in group["params"]):
                moments = {name: torch.zeros_like(shard) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[shard] = {"step": torch.zeros(()), **moments}
        return describe(distributed)

    module.DistributedOptimizer.state_dict = state_dict
