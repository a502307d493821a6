"""All that we hook in SGLang from 0.5.12 on, through its own `HookRegistry`."""

from __future__ import annotations

import functools
import gc

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import nn

from verl_sglang_fast.glue.seam import Function, Seam
from verl_sglang_fast.glue.sglang import fp8, lora, memory_saver, scheduler, seams, start
from verl_sglang_fast.receiver.rearranging import watch_back_ends


def register_hooks() -> None:
    """Each takes the original function first."""
    hooks: dict[Seam, Function] = {
        seams.MAKE_MEMORY_SAVER: memory_saver.use_a_pool_for_each_tag,
        seams.CHOOSE_FP8_METHOD: fp8.leave_ragged_layers_unquantized,
        seams.BUILD_MODEL: _build_and_watch,
        seams.RANDOMISE: start.randomise_only_parameters,
        seams.LOAD_MODEL: scheduler.note_runner,
        seams.REPORT_SIZES: scheduler.report_state_pool,
        seams.BEFORE_SLEEP: scheduler.save_before_sleep,
        seams.AFTER_WAKING: scheduler.restore_after_waking,
        seams.FILL_ADAPTER: scheduler.fill_adapter,
        seams.WAIT_FOR_UNLOAD: lora.skip_wait_for_unload,
        seams.WRAP_EXPERTS: lora.show_runner_config,
        seams.END_UPDATE: scheduler.watch_end_of_update,
    }
    for seam, hook in hooks.items():
        if seam.exists:
            HookRegistry.register(seam.dotted_name(), hook, HookType.AROUND)


def _build_and_watch(build: Function, *args: object, **kwargs: object) -> nn.Module:
    _freeze_imports()
    model = start.build_and_note_start(build, *args, **kwargs)
    if not seams.UPDATE_SESSIONS.exists:  # with those, SGLang would rearrange the weights again after us
        watch_back_ends(model)
    return model


@functools.cache
def _freeze_imports() -> None:
    """A trace makes enough objects to set off a full collection, which takes most of a second over SGLang's modules.

    Frozen cycles are never freed, so this comes before the first tensor. See https://docs.python.org/3/library/gc.html
    """
    gc.freeze()
