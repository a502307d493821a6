"""SGLang's server arguments: the ones that we add, and the names that its releases give them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from verl_sglang_fast.glue.sglang import seams

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

LOADER = "verl_sglang_fast.glue.sglang.scheduler.load"
LOADER_WITH_DRAFT = f"{LOADER}_with_draft"

_RENAMED = {  # in 0.5.14
    "disable_piecewise_cuda_graph": "disable_prefill_cuda_graph",
    "cuda_graph_max_bs": "cuda_graph_max_bs_decode",
}


def with_our_server_args(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's SGLang arguments, with our loader and our defaults."""
    args = dict(given)
    theirs = args.get("custom_weight_loader") or []
    if isinstance(theirs, str):
        theirs = [theirs]
    args["custom_weight_loader"] = [*theirs, LOADER, LOADER_WITH_DRAFT]
    if args.get("disable_shared_experts_fusion") is None:
        args["disable_shared_experts_fusion"] = not args.get("enforce_shared_experts_fusion")
    overrides = json.loads(args.get("json_model_override_args") or "{}")
    if overrides.get("quantization_config", {}) is None and not args.get("quantization"):
        args["quantization"] = "unquant"  # or on Blackwell, SGLang would take FP8 from the files' own headers
    return args


def make_server_args(**arguments: object) -> ServerArgs:
    """SGLang's `ServerArgs`, from arguments as 0.5.12 or the installed release names them."""
    return seams.SERVER_ARGS.get()(**_renamed(arguments))


def unknown_arguments(arguments: Mapping[str, object]) -> list[str]:
    return sorted(_renamed(arguments).keys() - fields_of(seams.SERVER_ARGS.get()))


def fields_of(record: Any) -> frozenset[str]:
    """SGLang's records are dataclasses in some releases and msgspec's structs in others."""
    if dataclasses.is_dataclass(record):
        return frozenset(field.name for field in dataclasses.fields(record))
    return frozenset(record.__struct_fields__)


def _renamed(arguments: Mapping[str, object]) -> dict[str, object]:
    known = fields_of(seams.SERVER_ARGS.get())
    renamed = dict(arguments)
    for old, new in _RENAMED.items():
        if old in renamed and old not in known:
            renamed.setdefault(new, renamed.pop(old))
    if "disaggregation_decode_tp" not in known:  # verl passes it, and these releases find it out themselves
        renamed.pop("disaggregation_decode_tp", None)
    if "enable_dp_attention" not in known and renamed.pop("enable_dp_attention", False):  # in 1.0.1
        renamed["attn_dp_size"] = renamed.pop("dp_size", 1)
    return renamed
