"""Megatron's optimizer for `optimizer_cpu_offload`, with a step that runs on the GPU.

Megatron copies the gradients to the host, steps there, and copies the weights back. Here the state comes to the
gradients. It keeps the form that Megatron's checkpoints expect.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer
from torch import Tensor

from verl_sglang_fast.offload.adam import Run, Step, Update
from verl_sglang_fast.transport.async_copies import AsyncCopies

if TYPE_CHECKING:
    from megatron.core.optimizer import DistributedOptimizer

_KEYS = ("exp_avg", "exp_avg_sq", "master_param")
"""In the order of `Run.state`. A weight in fp32 is its own master."""


class StreamedOptimizer(HybridDeviceOptimizer):
    """Megatron tells by that base class how to save and load it. None of the base's inner optimizers are built."""

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any], device: torch.device) -> None:
        torch.optim.Optimizer.__init__(self, groups, defaults)
        self.begun = 0
        """How many steps have started to write."""
        self._device = device
        self._copies = AsyncCopies(device), AsyncCopies(device)
        self._runs = _runs_of(self.param_groups, defaults["offload_fraction"], device)

    def reserve(self) -> None:
        """Start to pin the host's state, which the first step makes."""
        for _, run in self._runs:
            run.reserve()

    def resident_state(self) -> Iterator[Tensor]:
        """What `optimizer_offload_fraction` leaves on the GPU."""
        for _, run in self._runs:
            if not run.on_host:
                for state in run.state:
                    yield from state

    def resident_sizes(self) -> Iterator[int]:
        """The bytes of each tensor of `resident_state`, also before it exists."""
        for _, run in self._runs:
            if run.on_host:
                continue
            for weight in run.weights:
                yield from [torch.float32.itemsize * weight.numel()] * run.kinds

    def step(self, closure: None = None) -> None:
        self.settle()
        updates = [(run, self._update_of(self.param_groups[group], run)) for group, run in self._runs]
        step = Step(updates, self._device)
        self.begun += 1
        step.apply(*self._copies)
        for run, update in updates:
            for weight, gradient, number in zip(run.weights, update.gradients, update.numbers, strict=True):
                if gradient is not None:  # a new tensor, since a load gives all weights the same one
                    self.state[weight]["step"] = torch.tensor(float(number), device="cpu")

    def settle(self) -> None:
        """Make the state if there is none. Take in any tensor that a load has put in the place of one of ours."""
        for _, run in self._runs:
            if not run.state:
                run.make_state()
            for weight, tensors in zip(run.weights, run.state, strict=True):
                state = self.state[weight]
                if "step" not in state:
                    state["step"] = torch.zeros((), device="cpu")
                for key, ours in zip(_KEYS, (*tensors, weight), strict=False):
                    if state.get(key, ours) is not ours:
                        ours.detach().copy_(state[key].detach().view(ours.shape))
                    state[key] = ours

    @contextmanager
    def copied(self) -> Iterator[None]:
        """Within the block the host's state is a copy, which an asynchronous save may read while we step."""
        self.settle()
        runs = [run for _, run in self._runs if run.on_host]
        ours = [run.state for run in runs]
        try:
            for run in runs:
                self._exchange(run, list(map(_cloned, run.state)))
            yield
        finally:
            for run, state in zip(runs, ours, strict=True):
                self._exchange(run, state)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return torch.optim.Optimizer.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's own would cast the state to the weights' dtype, and move it to their device."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, number in zip(group["params"], saved["params"], strict=True):
                self.state[weight].update(state_dict["state"].get(number, {}))
            group.update(saved, params=group["params"])
        self.settle()

    def update_fp32_param_by_new_param(self) -> None:
        for _, run in self._runs:
            run.take_weights()

    @property
    def sub_optimizers(self) -> list[torch.optim.Optimizer]:
        """Megatron reads the count of steps from the state of an AdamW in this list."""
        counter = torch.optim.AdamW([torch.empty(0)])
        counter.state = self.state
        return [counter]

    dummy_step = _sync_hdo_state_to_sub_optimizers = settle

    def _exchange(self, run: Run, state: list[list[Tensor]]) -> None:
        run.state = state
        for weight, tensors in zip(run.weights, state, strict=True):
            self.state[weight].update(zip(_KEYS, tensors, strict=False))

    def _update_of(self, group: dict[str, Any], run: Run) -> Update:
        gradients = [getattr(weight, "decoupled_grad", weight.grad) for weight in run.weights]
        numbers = [int(self.state[weight]["step"]) + 1 for weight in run.weights]
        return Update(gradients, numbers, group["lr"], group["betas"], group["eps"], group["weight_decay"])


def stream_state(optimizers: Sequence[DistributedOptimizer], device: torch.device) -> list[StreamedOptimizer]:
    """Give those that run on the CPU our step. None may have stepped yet."""
    streamed = []
    for each in optimizers:
        if isinstance(each.optimizer, HybridDeviceOptimizer):
            each.optimizer = StreamedOptimizer(each.optimizer.param_groups, each.optimizer.defaults, device)
            streamed.append(each.optimizer)
    if streamed:
        gc.collect()  # Megatron's optimizers have their masters already, and their hooks hold them in cycles
        if device.type == "cuda":
            torch._C._host_emptyCache()
    return streamed


def _cloned(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _runs_of(groups: list[dict[str, Any]], host_fraction: float, device: torch.device) -> list[tuple[int, Run]]:
    """Each with the number of its group. The same weights have their state on the host as under Megatron."""
    to_go = host_fraction * sum(weight.numel() for group in groups for weight in group["params"])
    alike = defaultdict(list)
    for number, group in enumerate(groups):
        for weight in group["params"]:
            alike[number, weight.dtype, to_go > 0].append(weight)
            to_go -= weight.numel()
    return [(number, Run(weights, on_host, device)) for (number, _, on_host), weights in alike.items()]
