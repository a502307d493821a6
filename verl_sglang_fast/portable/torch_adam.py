"""Let Megatron resume PyTorch's Adam, to which it falls back without Transformer Engine and Apex."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from verl_sglang_fast.import_hooks import after_import

if TYPE_CHECKING:
    from megatron.core.optimizer import DistributedOptimizer


@after_import("megatron.core.optimizer.distrib_optimizer")
def _state_before_the_first_step(module: ModuleType) -> None:
    """To load a checkpoint, Megatron asks a fresh optimizer for its step count, and this one has none yet."""
    torch = module.torch
    describe = module.DistributedOptimizer.state_dict

    def state_dict(distributed: DistributedOptimizer) -> dict[str, object]:
        adam = distributed.optimizer
        if not module.HAVE_APEX_OR_TE and not adam.state:
            for group in adam.param_groups:
                for shard in group["params"]:
                    moments = {name: torch.zeros_like(shard) for name in ("exp_avg", "exp_avg_sq")}
                    adam.state[shard] = {"step": torch.zeros(()), **moments}
        return describe(distributed)

    module.DistributedOptimizer.state_dict = state_dict
