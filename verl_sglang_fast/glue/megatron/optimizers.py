"""What Megatron's optimizers lack in order to resume with the state that they saved.

A *hybrid* is Megatron's optimizer for `optimizer_cpu_offload`. See
https://github.com/NVIDIA/Megatron-LM/blob/core_v0.18.0/megatron/core/optimizer/cpu_offloading/hybrid_optimizer.py
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import torch

from verl_sglang_fast.glue.seam import replaced

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer


def chained(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """Experts have an optimizer of their own."""
    return list(getattr(optimizer, "chained_optimizers", [optimizer]))


@contextmanager
def loading_state(optimizer: MegatronOptimizer) -> Iterator[None]:
    """Put this around the load of both the model and the optimizer."""
    adams = [each.optimizer for each in chained(optimizer) if each.optimizer is not None]
    with ExitStack() as stack:
        for hybrid in filter(steps_on_cpu, adams):
            # Megatron makes the state by a step, which writes the masters of a fresh job over the model. It would
            # take that step after the model has been loaded.
            if not hybrid.state:
                hybrid.dummy_step()
            update = functools.partial(_take_loaded_masters, hybrid)
            stack.enter_context(replaced(hybrid, "_update_fp32_params_by_new_state", update))
        yield
    for adam in adams:
        _restore_step_counts(adam)


@torch.no_grad()
def reload_masters(optimizer: MegatronOptimizer) -> None:
    """Set the optimizer's copies of the weights to the model's. With a hybrid, Megatron leaves out those below."""
    for each in chained(optimizer):
        if hasattr(each.optimizer, "sub_optimizers") and hasattr(each, "shard_float16_groups"):
            pairs = zip(chain(*each.shard_fp32_from_float16_groups), chain(*each.shard_float16_groups), strict=True)
            for master, weight in pairs:
                if master is not None and weight is not None:
                    master.copy_(weight)
        if steps_on_cpu(each.optimizer):
            for weight, on_host in each.optimizer.gpu_params_map_cpu_copy.items():
                on_host.copy_(weight)
    optimizer.reload_model_params()


def steps_on_cpu(adam: object) -> bool:
    return hasattr(adam, "cpu_optimizers")


def _take_loaded_masters(hybrid: HybridDeviceOptimizer) -> None:
    """Megatron's own raises a KeyError for each weight in fp32."""
    for weight, state in hybrid.state.items():
        hybrid.param_to_inner_param[weight].data.copy_(state["master_param"])


def _restore_step_counts(adam: torch.optim.Optimizer) -> None:
    """A checkpoint has one for each group. PyTorch's Adam counts for each weight, where the load leaves a fresh job's.

    With too low a count, Adam's bias correction shrinks the next thousand steps.
    """
    for group in adam.param_groups:
        if group.get("step") is not None:
            for weight in group["params"]:
                state = adam.state.get(weight, {})
                if "step" in state:
                    state["step"] = torch.full_like(state["step"], float(group["step"]))
        if steps_on_cpu(adam):  # before each step it would set the count of its GPU's optimizer back to this
            group.pop("step", None)
