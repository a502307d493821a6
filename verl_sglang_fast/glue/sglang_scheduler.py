"""Our `custom_weight_loader`, and the one patch of SGLang. Both run in each scheduler process."""

from __future__ import annotations

from functools import cache
from typing import Any

from verl_sglang_fast.receiver.receiver import Receiver

_receivers: dict[Any, Receiver] = {}


def load(model: Any, named_tensors: list[tuple[str, Any]]) -> None:
    """The request holds one pair, whose name is the ticket."""
    ((ticket, _),) = named_tensors
    if model not in _receivers:
        _receivers[model] = Receiver(model)
        _carry_keepsakes_through_sleep()
    _receivers[model].serve(ticket)


@cache
def _carry_keepsakes_through_sleep() -> None:
    """SGLang 0.5.12 calls these two functions just before it frees the weights and just after it maps them again.

    On their own they save only registered buffers.
    """
    from sglang.srt.managers import scheduler_update_weights_mixin as mixin

    export_state, import_state = mixin._export_static_state, mixin._import_static_state

    def before_sleep(model: Any) -> Any:
        _receivers[model].keepsakes.save()
        return export_state(model)

    def after_waking(model: Any, state: Any) -> None:
        _receivers[model].keepsakes.restore()
        import_state(model, state)

    mixin._export_static_state, mixin._import_static_state = before_sleep, after_waking
