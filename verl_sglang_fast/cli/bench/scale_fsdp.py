"""The steps of `scale` for FSDP2, under which every rank holds rows of every tensor. Each runs in a worker process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM

from verl_sglang_fast.cli.bench.lone_rank import Cluster, Script, decode, encode, write_script
from verl_sglang_fast.cli.bench.meter import costed
from verl_sglang_fast.cli.bench.results import Cost
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.shard_index import Held, Shard, shards_of
from verl_sglang_fast.trace.dry_runs import trace_export

LLAMA_70B: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}


def trace_first_rank(folder: Path, ranks: int) -> tuple[list[Spec], bytes, Cost]:
    with _sharded(folder, ranks) as model:

        def export() -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, shard.full_tensor().bfloat16()) for name, shard in model.state_dict().items())

        trace, cost = costed(lambda: trace_export([model], export))
    return trace.manifest, encode(trace.held), cost


def script_of_first_rank(
    manifest: list[Spec], held: bytes, wanted: list[bytes], ranks: int, bucket_bytes: int
) -> Script:
    """The other ranks' shards follow from the first's: each has as many rows, until there are none left."""
    first = decode(held, type=Held)
    shapes = {spec.name: spec.shape for spec in manifest}
    own = dict(shards_of(0, first))

    def shards(name: str) -> list[Shard]:
        _, source, piece = own[name]
        numel = prod(shapes[name])
        each = piece.move.numel
        moves = (make_move(start, 0, [(min(each, numel - start), 1, 1)]) for start in range(0, numel, each))
        return [Shard(rank, source, piece._replace(move=move)) for rank, move in enumerate(moves)]

    holding = [-(-prod(shapes[name]) // shard.piece.move.numel) for name, shard in own.items()]
    counts = [sum(rank < holders for holders in holding) for rank in range(ranks)]
    places = [decode(data, type=Held) for data in wanted]
    return write_script(
        Cluster([[rank] for rank in range(ranks)], counts, shards, list(own), places), 0, first, bucket_bytes
    )


@contextmanager
def _sharded(folder: Path, ranks: int) -> Iterator[Any]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        mesh = init_device_mesh("cpu", (ranks,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        yield model
    finally:
        dist.destroy_process_group()
