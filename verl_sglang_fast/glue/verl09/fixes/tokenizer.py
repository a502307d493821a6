"""Moonlight has DeepSeek-V3's model type and a tokenizer of its own, which transformers 5 and verl would break.

See https://github.com/huggingface/transformers/pull/44801
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.import_hooks import after_import

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def use_the_models_own_tokenizer() -> None:
    after_import("transformers.models.auto.tokenization_auto")(_run_its_code)
    after_import("transformers.models.gpt2.tokenization_gpt2")(_restore_what_it_imports)
    seams.TOKEN_BUILDER.wrap(_join_turns_without_deepseeks_tokens)


def _run_its_code(module: object) -> None:
    getattr(module, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", set()).discard("deepseek_v3")


def _restore_what_it_imports(module: object) -> None:
    if seams.BYTES_TO_UNICODE.exists:
        vars(module).setdefault("bytes_to_unicode", seams.BYTES_TO_UNICODE.get())


def _join_turns_without_deepseeks_tokens(
    verls_create: Function, tokenizer: PreTrainedTokenizerBase, *args: object, **kwargs: object
) -> object:
    if kwargs.get("hf_model_type") == "deepseek_v3" and seams.DEEPSEEK_EOS.exists:
        number = tokenizer.convert_tokens_to_ids(seams.DEEPSEEK_EOS.get())
        if number in (None, tokenizer.unk_token_id):
            kwargs.setdefault("model_family", "default")
    return verls_create(tokenizer, *args, **kwargs)
