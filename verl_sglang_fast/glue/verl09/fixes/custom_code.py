"""transformers 5 initializes a model again after loading it, and older model code then overwrites the loaded weights.

It prevents that for code from the model's folder. Some releases do not for code that another package has registered, as
Megatron-Bridge does on import. See `_initialize_weights` in
https://github.com/huggingface/transformers/blob/main/src/transformers/modeling_utils.py
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from verl_sglang_fast.glue.verl09 import seams


def keeping_loaded_weights() -> AbstractContextManager[None]:
    if not seams.IS_REMOTE_CODE.exists:
        return nullcontext()
    return seams.IS_REMOTE_CODE.replaced(classmethod(_is_outside_transformers))


def _is_outside_transformers(model_class: type) -> bool:
    return not model_class.__module__.startswith("transformers.")
