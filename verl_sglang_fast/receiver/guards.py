"""Keep an engine from generating with weights that are wrong in ways that the proof cannot see."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from verl_sglang_fast.errors import NotDirect, SyncError, name_some
from verl_sglang_fast.layout.learn import Weights, trace_load


class Interlock:
    """From a sync's first write until all ranks have finished it, the model cannot run."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = vars(model)
        self._forward: Any = None

    def close(self) -> None:
        if self._attributes.get("forward") is not _refuse:
            self._forward, self._attributes["forward"] = self._attributes.get("forward"), _refuse

    def open(self) -> None:
        del self._attributes["forward"]
        if self._forward is not None:
            self._attributes["forward"] = self._forward


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise SyncError("a sync failed half-way, so this engine's weights are a mixture and it must not generate")


def check_reloadable(model: nn.Module) -> None:
    """SGLang lets each layer's back end rearrange its weights once, after the first load, and never again."""
    try:
        trace = trace_load(_AfterLoading(model), [])
        changed = [name.removeprefix("model.") for name in (*trace.wanted, *trace.rebound)]
        what = f"rearranges {name_some(changed)} after loading" if changed else None
    except NotDirect as obstacle:
        what = f"does something to its weights after loading ({obstacle})"
    if what:
        raise SyncError(
            f"the engine {what}, so any sync would leave it wrong. Choose a back end that does not, as with "
            "+actor_rollout_ref.rollout.engine_kwargs.sglang.moe_runner_backend=triton, and a model folder that "
            "is not quantised."
        )


class _AfterLoading(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def load_weights(self, weights: Weights) -> None:
        for layer in self.model.modules():
            if (method := getattr(layer, "quant_method", None)) is not None:
                method.process_weights_after_loading(layer)
