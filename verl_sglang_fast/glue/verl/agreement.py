"""Compare the engine's probabilities with the trainer's. Neither passes through any code that maps or moves weights."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.log import logger
from verl_sglang_fast.options import PREFIX


class Agreement:
    """Every trainer rank makes one."""

    def __init__(self, most_gap: float, top_p: float, device: torch.device) -> None:
        """Some releases of SGLang report probabilities that `top_p` has scaled up, which is allowed for."""
        self._bound = most_gap - math.log(top_p)
        self._sums = torch.zeros(4, dtype=torch.float64, device=device)

    def add(self, engine: Tensor, trainer: Tensor, counted: Tensor) -> None:
        """Log-probabilities of the same tokens. An agent loop gives 0 for a token that no engine has sampled."""
        counted = counted.bool() & (engine != 0)
        engine = engine[counted].double()
        trainer = trainer.detach()[counted].double()
        sums = counted.sum(), engine.sum(), trainer.sum(), (engine - trainer).abs().sum()
        self._sums += torch.stack(sums).to(self._sums)

    def judge(self) -> bool:
        """A collective, which raises on all ranks. Returns whether any rank had a token to compare."""
        dist.all_reduce(self._sums)
        tokens, *sums = self._sums.tolist()
        self._sums.zero_()
        if not tokens:
            return False
        engine, trainer, gap = (each / tokens for each in sums)
        if not gap <= self._bound:  # also if it is NaN
            raise SyncError(
                f"the engine does not run the trainer's model. The tokens that it sampled have a mean log-probability "
                f"of {engine:.3f} by the engine and {trainer:.3f} by the trainer. A token's two figures are {gap:.3f} "
                f"apart on average, and the bound is {self._bound:.3f}. Nothing has been trained. Likely causes: the "
                "trainer and SGLang build different models from this config.json (check override_config, "
                "override_transformer_config and the rotary settings); the bridge loads or exports a tensor wrongly; "
                "a kernel or a quantization is broken on this GPU; or an agent loop samples at another temperature "
                f"or changes the tokens. If this difference is meant, raise {PREFIX}.max_logprob_gap."
            )
        if dist.get_rank() == 0:
            said = (
                "sglang_fast: the engine's log-probabilities are within %.4f of the trainer's on average (bound %.2f)"
            )
            logger.info(said, gap, self._bound)
        return True


def say_not_compared(reason: str) -> None:
    if dist.get_rank() == 0:
        logger.warning(
            "sglang_fast: the engine's probabilities are not compared with the trainer's, because %s", reason
        )
