"""A second `custom_weight_loader`, through which the benchmark looks inside the engine. It runs no sync."""

from __future__ import annotations

import time
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch

from verl_sglang_fast.cli.bench.random_weights import random_weight
from verl_sglang_fast.glue.sglang.fp8 import restore_cache_scales
from verl_sglang_fast.kernels.checksum import checksums
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.receiver.fp8 import held_in_fp8
from verl_sglang_fast.sender.fp8 import quantize_export
from verl_sglang_fast.trace.state import flat_storages
from verl_sglang_fast.transport.device import release_cached_memory, synchronize


class Order(msgspec.Struct):
    action: Literal["load", "poison", "checksum", "time_load"]
    answer_file: str
    manifest: list[Spec] = []
    names: list[str] = []
    seed: int = 0
    tied: bool = False


class Answer(msgspec.Struct):
    digests: dict[str, bytes] = {}
    seconds: float = 0.0


def load(model: Any, named_tensors: list[tuple[str, Any]]) -> None:
    order = msgspec.json.decode(named_tensors[0][0], type=Order)
    device = next(model.parameters()).device
    answer = Answer()
    if order.action == "load":
        weights: Weights = ((spec.name, random_weight(spec, order.seed, order.tied, device)) for spec in order.manifest)
        model.load_weights(_as_the_model_holds_them(weights, model, order.manifest))
    elif order.action == "poison":
        storages = flat_storages(model)
        for name in order.names:
            storages[name].view(torch.uint8).fill_(0xFF)
    elif order.action == "checksum":
        answer.digests = checksums(flat_storages(model))
    else:
        answer.seconds = _time_load(model, order.manifest, device)
    synchronize(device)
    release_cached_memory(device)
    Path(order.answer_file).write_bytes(msgspec.msgpack.encode(answer))


def _as_the_model_holds_them(weights: Weights, model: Any, manifest: list[Spec]) -> Weights:
    """If it is in FP8, they go through verl's quantizer, each one whole."""
    if not any(parameter.dtype == torch.float8_e4m3fn for parameter in model.parameters()):
        return weights
    from verl_sglang_fast.glue.verl09.rollout.fp8 import VerlsQuantizer

    restore_cache_scales(model)  # as our first sync would, which would then look like a wrong weight
    in_fp8 = compress(manifest, held_in_fp8(model, manifest, model.load_weights))
    return quantize_export(weights, VerlsQuantizer(torch.bfloat16, Path()), {spec.name for spec in in_fp8}, [])


def _time_load(model: Any, manifest: list[Spec], device: torch.device) -> float:
    """The tensors exist beforehand. They share memory, since a second copy of the model would not fit."""
    sizes = [spec.nbytes for spec in manifest]
    scratch = torch.randint(0, 64, (max(sizes),), dtype=torch.uint8, device=device)
    weights = [
        (name, scratch[:size].view(dtype_named(dtype)).view(shape))
        for (name, shape, dtype), size in zip(manifest, sizes, strict=True)
    ]
    synchronize(device)
    started = time.perf_counter()
    model.load_weights(weights)
    synchronize(device)
    return time.perf_counter() - started
