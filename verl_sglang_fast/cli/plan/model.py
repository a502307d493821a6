"""Find the model's config.json, and copy it into a form that loads with no other file."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from verl_sglang_fast.errors import ConfigError


def find_folder(path: str) -> Path:
    """A name on the Hugging Face hub is looked up in the local cache alone."""
    folder = Path(path).expanduser()
    if folder.exists():
        return folder.resolve()
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(path, "config.json")
    except ValueError:  # not a name either
        cached = None
    if not isinstance(cached, str):
        raise ConfigError(
            f"there is no folder {folder}. Set actor_rollout_ref.model.path to one that holds the model's config.json."
        )
    return Path(cached).parent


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
