"""Where a pretrained model's files come from: a folder, or the Hugging Face hub."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import httpx
from huggingface_hub import errors, model_info, snapshot_download, try_to_load_from_cache

from verl_sglang_fast.errors import ConfigError

_TIMEOUT_S = 10
_EXAMPLE = "Give a model's folder, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."


class Source(Protocol):
    files: set[str]
    """The names of the files that it has."""

    def fetch(self, names: Collection[str]) -> Path:
        """A folder that holds at least these files."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        try:
            self.files = {file.name for file in path.iterdir() if file.is_file()}
        except OSError as error:
            raise ConfigError(f"cannot read the folder {path}: {error.strerror}. {_EXAMPLE}") from error

    def fetch(self, names: Collection[str]) -> Path:
        return self._path


class Hub:
    def __init__(self, model: str) -> None:
        self._model = model
        self.files = {file.rfilename for file in model_info(model, timeout=_TIMEOUT_S).siblings or []}

    def fetch(self, names: Collection[str]) -> Path:
        try:
            return Path(snapshot_download(self._model, allow_patterns=list(map(glob.escape, names)))).resolve()
        except errors.GatedRepoError as error:
            raise ConfigError(
                f"{self._model} is gated. Ask for access on its page of the hub, then run `hf auth login`."
            ) from error
        except (OSError, httpx.HTTPError) as error:
            raise ConfigError(
                f"could not download {self._model}: {_cause(error)}. Check the network and the disk, and run it again."
            ) from error


def find(model: str) -> Source:
    """A folder of that name comes before the hub, as in transformers."""
    path = os.path.expanduser(model)
    if os.path.exists(path):
        return Folder(Path(path))
    try:
        return Hub(model)
    except errors.HFValidationError as error:
        raise ConfigError(f"{model!r} is neither a folder nor an id on the Hugging Face hub. {_EXAMPLE}") from error
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            return _cached(model, error)
        raise ConfigError(
            f"there is no folder {model!r}, and the Hugging Face hub shows no such model (status "
            f"{error.response.status_code}). Check the spelling. For a private model, run `hf auth login`."
        ) from error
    except (OSError, ValueError, httpx.HTTPError) as error:  # a ValueError if a proxy answers with a page of its own
        return _cached(model, error)


def _cached(model: str, error: Exception) -> Folder:
    unreachable = f"the Hugging Face hub cannot be reached ({_cause(error)})"
    config = try_to_load_from_cache(model, "config.json")
    if not isinstance(config, str):
        raise ConfigError(
            f"there is no folder {model!r}, {unreachable}, and its cache has no such model. "
            "Connect to the hub, or give a folder that holds the model."
        ) from error
    print(f"Using the cached files of {model}, because {unreachable}.", file=sys.stderr)
    return Folder(Path(config).parent)


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
