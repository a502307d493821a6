"""The copy kernel on the real moves of one TP16 rank of DeepSeek-V3. It is run as a module, like `measure`."""

from __future__ import annotations

import re
from itertools import starmap
from math import prod
from pathlib import Path

import msgspec
import torch
import triton.testing

from verl_sglang_fast.cli.bench.results import KernelResults, KernelSpeed
from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.glue.sglang.meta_model import meta_engine
from verl_sglang_fast.kernels.copier import Copier
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.kernels.table import SOURCE, TARGET, make_table, reach
from verl_sglang_fast.layout.dtypes import dtype_named
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.moves import make_move
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.layout.shard_index import Holders, ShardIndex
from verl_sglang_fast.portable.meta_trainer import Layout, meta_trainer
from verl_sglang_fast.schedule.planner import Copy, find_pulls
from verl_sglang_fast.trace.dry_runs import trace_load

_RANK = 5
_ENGINE_SIZE = 16
_LATER_LAYER = re.compile(r"layers\.([5-9]|\d\d)\.")
"""The sources of the first five layers, three dense and two with experts, take 53 GB."""


def main(device: torch.device) -> KernelResults:
    report_progress("Tracing DeepSeek-V3")
    with meta_trainer(Path("model"), Layout(), 0, 1) as trainer:
        manifest = [Spec.of(name, tensor) for name, tensor in trainer.export()]
    wanted = trace_load(meta_engine(Path("model"), _RANK, tp_size=_ENGINE_SIZE).model, manifest).wanted
    whole = {
        name: [Piece(Ref(name, (dtype,)), make_move(0, 0, [(prod(shape), 1, 1)]))] for name, shape, dtype in manifest
    }
    pulls = find_pulls(0, wanted, ShardIndex.of([Holders([0], whole)], ["here"]))
    names = list(wanted)
    copies, local_copies = (
        [copy for copy in some if not _LATER_LAYER.search(names[copy.target])]
        for some in (pulls.copies[0], pulls.local_copies)
    )
    report_progress("Timing the kernel")
    kinds = {
        "all moves of the first five layers": [copies, local_copies],
        "their down_proj columns": [[copy for copy in copies if re.search("w2_weight|down_proj", names[copy.target])]],
        "w_kc of all layers": [[copy for copy in pulls.local_copies if names[copy.target].endswith("w_kc")]],
    }
    return KernelResults(torch.cuda.get_device_name(), {kind: _time(lists, device) for kind, lists in kinds.items()})


def _time(lists: list[list[Copy]], device: torch.device) -> KernelSpeed:
    torch.cuda.empty_cache()
    runs = []
    exact = True
    alive = []
    for copies in lists:
        table = make_table(copies)
        sources, targets = (
            [torch.empty(size, dtype=torch.uint8, device=device).random_(64) for size in reach(table, side).tolist()]
            for side in (SOURCE, TARGET)
        )
        alive.append((sources, targets))
        runs.append((Copier(table, device), PointerTable.of(sources, device), PointerTable.of(targets, device)))
        Copier.run(*runs[-1])
        for target, source, (here, there, dims), (source_dtype, _, target_dtype) in copies:
            counts, written, read = zip(*dims, strict=True)
            expected = sources[source].view(dtype_named(source_dtype)).as_strided(counts, read, there)
            found = targets[target].view(dtype_named(target_dtype)).as_strided(counts, written, here)
            exact &= torch.equal(found, expected.to(found.dtype))
    nbytes = sum(copy.wire_bytes for copies in lists for copy in copies)
    plain = torch.empty(2, nbytes, dtype=torch.uint8, device=device).random_()
    kernel_ms = triton.testing.do_bench(lambda: list(starmap(Copier.run, runs)), return_mode="median")
    copy_ms = triton.testing.do_bench(lambda: plain[0].copy_(plain[1]), return_mode="median")
    return KernelSpeed(sum(map(len, lists)), nbytes, kernel_ms / 1000, copy_ms / 1000, exact)


if __name__ == "__main__":
    Path("results.json").write_bytes(msgspec.json.encode(main(torch.device("cuda:0"))))
