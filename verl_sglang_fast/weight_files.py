"""Read and write a Hugging Face model's safetensors files."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it, such as BF16."""


def read_headers(folder: Path) -> dict[str, Header]:
    return dict(each_header(folder))


def each_header(folder: Path) -> Iterator[tuple[str, Header]]:
    """A name comes once for each file that has it. It raises for a file that is shorter than its header says."""
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  (it is no dict)
                view = file.get_slice(name)
                yield name, Header(tuple(view.get_shape()), view.get_dtype())


def read_weights(folder: Path, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in filter(names.__contains__, file.keys()):
                yield name, file.get_tensor(name)


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> list[str]:
    """In place of any that the folder has. One shard is written while the next is gathered. Returns the names."""
    folder.mkdir(parents=True, exist_ok=True)
    parts: list[tuple[Path, list[str]]] = []
    total_bytes = 0
    with ThreadPoolExecutor(1, "sglang_fast_save") as writer:
        writing: Future[None] | None = None
        for shard in _shards_on_host(weights):
            if writing is not None:
                writing.result()
            path = folder / f"shard-{len(parts)}.part"
            writing = writer.submit(save_file, shard, path, {"format": "pt"})
            parts.append((path, list(shard)))
            total_bytes += sum(tensor.nbytes for tensor in shard.values())
        assert writing is not None
        writing.result()

    for stale in folder.glob("model*.safetensors"):  # of an earlier save of this step, which loaders would mix in
        stale.unlink()
    files = {}
    for number, (path, names) in enumerate(parts, 1):
        final = _SINGLE if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
        path.rename(folder / final)
        files.update(dict.fromkeys(names, final))
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": files}, indent=2))
    return list(files)


def _shards_on_host(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """At least one."""
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    for name, tensor in weights:
        if shard and shard_bytes + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            shard_bytes = 0
        shard[name] = tensor.detach().to("cpu", copy=True).contiguous()  # safetensors refuses tied tensors
        shard_bytes += tensor.nbytes
    yield shard
