"""Have a Megatron trainer resume with the weights that it saved, whichever contents it loads."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

from verl_sglang_fast.glue.megatron.optimizers import chained, loading_state, reload_masters, steps_on_cpu
from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.log import logger

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager


def load_one_set_of_weights(
    verls_load: Function, manager: MegatronCheckpointManager, *args: object, **kwargs: object
) -> None:
    """The optimizer has an fp32 copy of the weights, and overwrites the parameters from it at each step.

    See https://github.com/verl-project/verl/blob/v0.9.1/verl/utils/checkpoint/megatron_checkpoint_manager.py
    """
    contents = list(manager.checkpoint_load_contents)
    loads_weights = "model" in contents or "hf_model" in contents
    if manager.should_load_optimizer and manager.should_save_model and not loads_weights:
        logger.info("sglang_fast: the model is loaded too, since the optimizer's state holds its weights")
        manager.checkpoint_load_contents = [*contents, "model"]
    loads_state = manager.optimizer is not None and manager.should_load_optimizer
    if loads_state:
        _fetch_offloaded_masters(manager.optimizer)
    with loading_state(manager.optimizer) if loads_state else nullcontext():
        verls_load(manager, *args, **kwargs)
    if manager.optimizer is not None and not loads_state:
        reload_masters(manager.optimizer)


def _fetch_offloaded_masters(optimizer: MegatronOptimizer) -> None:
    """With `optimizer_cpu_offload`, a load sorts the masters anew by their device, and the next step would fail.

    verl offloads them again after the load.
    """
    from verl.utils.megatron_utils import load_megatron_copy_params

    for each in chained(optimizer):
        if steps_on_cpu(each.optimizer):
            load_megatron_copy_params(each)
