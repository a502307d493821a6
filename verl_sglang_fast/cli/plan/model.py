"""Find the model's config.json, and copy it into a form that loads with no other file."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from verl_sglang_fast.errors import ConfigError

_MODEL = "actor_rollout_ref.model.path"


def find_folder(path: str, cwd: Path = Path(), with_code: bool = False) -> Path:
    """Of a model on the Hugging Face hub, it fetches no weights. Offline, it uses the cache."""
    folder = cwd / Path(path).expanduser()
    if folder.exists():
        return folder.resolve()
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    missing = f"there is no folder {folder}"
    try:
        folder = Path(hf_hub_download(path, "config.json")).parent
        if with_code:
            with suppress(OSError, httpx.HTTPError):  # most models need none, and the build says if this one does
                snapshot_download(path, revision=folder.name, allow_patterns="*.py")
        return folder
    except errors.HFValidationError as error:  # not an id either
        raise ConfigError(f"{missing}. Set {_MODEL} to one that holds the model's config.json.") from error
    except (errors.LocalEntryNotFoundError, httpx.TransportError) as error:
        raise ConfigError(
            f"{missing}, and the Hugging Face hub cannot be reached. Where it can, run `hf download {path} config.json "
            f"--local-dir FOLDER`, and set {_MODEL} to that folder."
        ) from error
    except (OSError, httpx.HTTPError) as error:
        raise ConfigError(
            f"{missing}, and the Hugging Face hub gives no config.json for it ({type(error).__name__}). Check the "
            "spelling. For a private or gated model, run `hf auth login`."
        ) from error


def copy_config(source: Path, fields: dict[str, Any], trusted: bool, target: Path) -> None:
    """The model's own code is left out wherever transformers knows the architecture, as it then needs none."""
    from transformers import CONFIG_MAPPING

    target.mkdir()
    if fields["model_type"] in CONFIG_MAPPING:
        fields = {key: value for key, value in fields.items() if key != "auto_map"}
    elif "auto_map" not in fields:
        raise ConfigError(f"transformers does not know the model type {fields['model_type']!r}. Check config.json.")
    elif not trusted:
        raise ConfigError(
            f"transformers does not know the model type {fields['model_type']!r}, so the code in {source} would have "
            "to run. If you trust it, set actor_rollout_ref.model.trust_remote_code=True."
        )
    else:
        for code in source.glob("*.py"):
            shutil.copyfile(code, target / code.name)
    (target / "config.json").write_text(json.dumps(fields))
