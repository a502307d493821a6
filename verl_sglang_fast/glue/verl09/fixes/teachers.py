"""verl adds an argument of vLLM's, on which SGLang raises. See https://github.com/verl-project/verl/pull/7648"""

from __future__ import annotations

from verl_sglang_fast.glue.seam import Function
from verl_sglang_fast.glue.verl.names import was_ours


def ask_what_sglang_takes(verls_parameters: Function, *args: object, **kwargs: object) -> dict[str, object]:
    asked = verls_parameters(*args, **kwargs)
    if any(was_ours(argument, "inference") for argument in (*args, *kwargs.values())):
        asked.pop("detokenize", None)
    return asked
