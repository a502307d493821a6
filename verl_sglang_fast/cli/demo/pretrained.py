"""Check that the demo can train a pretrained model, and only then fetch its weights."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_sglang_fast.cli.demo import capitals, fit, source
from verl_sglang_fast.errors import ConfigError, name_some
from verl_sglang_fast.model_folder import read_config
from verl_sglang_fast.portable.environment import portable_environment

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
_SMALL_FILES = {
    *_VOCABULARIES,
    *("added_tokens.json", "merges.txt", "special_tokens_map.json", "tokenizer_config.json"),
    *("chat_template.jinja", "config.json", "generation_config.json", _INDEX),
}
_OWN_CODE = "code of its own, which the demo never runs. Choose a model that transformers loads by itself."
_MOST_LAYERS = 1000
_KNOWN_TO_BRIDGE = {"DeepseekV3ForCausalLM", "LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
"""Asking about any other takes as long as importing Megatron."""
_NO_BRIDGE = 3


@dataclass(frozen=True)
class Pretrained:
    files: list[Path]
    prompts: list[capitals.Chat]
    prompt_tokens: int
    size: fit.Size

    def lay_out(self, folder: Path) -> None:
        """Links keep the user's path out of Hydra's overrides, and other weights in that folder from the loaders."""
        (folder / "model").mkdir()
        for file in self.files:
            (folder / "model" / file.name).symlink_to(file)
        capitals.write_prompts(folder / "prompts.parquet", self.prompts)


def prepare(model: str, device: str) -> Pretrained:
    """`model` is a folder or an id on the hub. The checks go from the quickest to the slowest."""
    origin = source.find(model)
    if "config.json" not in origin.files:
        raise ConfigError(f"{model} has no config.json. Give a model in Hugging Face's format.")
    if not origin.files & {_WEIGHTS, _INDEX}:
        raise ConfigError(
            f"{model} has no weights: neither {_WEIGHTS} nor {_INDEX}. "
            "Download them, or convert those of another format with transformers' save_pretrained."
        )
    small = origin.files & _SMALL_FILES
    folder = origin.fetch(small)
    _check_tokenizer_files(model, folder, small)
    shards = _shards(model, folder, origin.files)
    fields = read_config(folder)
    size = _size(model, folder, fields)
    prompts, prompt_tokens = _prompts(model, folder)
    fit.check_fit(model, size, prompt_tokens + capitals.RESPONSE_TOKENS, device)
    _check_bridge(model, fields["architectures"][0])
    folder = origin.fetch(small | shards)
    for shard in sorted(shards):
        _check_shard(folder / shard)
    return Pretrained([folder / name for name in sorted(small | shards)], prompts, prompt_tokens, size)


def _check_tokenizer_files(model: str, folder: Path, files: set[str]) -> None:
    """Without a vocabulary, transformers would make an empty tokenizer and say nothing."""
    if files & _VOCABULARIES:
        return
    if "tokenizer_config.json" in files and "auto_map" in _read_json(folder / "tokenizer_config.json"):
        raise ConfigError(f"the tokenizer of {model} needs {_OWN_CODE}")
    raise ConfigError(f"{model} has no tokenizer: none of {', '.join(sorted(_VOCABULARIES))}. Add its files.")


def _shards(model: str, folder: Path, files: set[str]) -> set[str]:
    if _INDEX not in files:
        return {_WEIGHTS}
    pointers = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(pointers, dict) or not pointers:
        raise ConfigError(f"{folder / _INDEX} has no weight_map. Download it again.")
    shards = set(map(str, pointers.values()))
    missing = sorted(shard for shard in shards if shard not in files or "/" in shard)
    if missing:
        raise ConfigError(f"{model} lacks weights that its index names: {name_some(missing)}. Download them.")
    return shards


def _size(model: str, folder: Path, fields: dict[str, Any]) -> fit.Size:
    import torch
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if fields["model_type"] not in CONFIG_MAPPING:
        if "auto_map" in fields:
            raise ConfigError(f"{model} needs {_OWN_CODE}")
        raise ConfigError(f"transformers does not know the model type {fields['model_type']!r}. Choose another model.")
    classes = fields.get("architectures")
    if not (isinstance(classes, list) and len(classes) == 1 and str(classes[0]).endswith("ForCausalLM")):
        raise ConfigError(
            f"the architectures of {model} are {classes}. Choose a model for text alone, with one ...ForCausalLM."
        )
    if fields.get("quantization_config"):
        raise ConfigError(f"{model} is quantized, and the demo trains in bf16. Choose its unquantized release.")
    layers = fields.get("num_hidden_layers")
    if isinstance(layers, int) and not 0 < layers <= _MOST_LAYERS:  # building them would take all memory
        raise ConfigError(f"{model} claims {layers:,} layers. Correct num_hidden_layers in its config.json.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        return fit.Size(empty.num_parameters(), config.num_hidden_layers, config.hidden_size, config.vocab_size)
    except Exception as error:
        raise ConfigError(f"transformers cannot build {model}: {error}. Check its config.json.") from error


def _prompts(model: str, folder: Path) -> tuple[list[capitals.Chat], int]:
    """The prompts, and the tokens of the longest."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(f"the tokenizer of {model} needs {_OWN_CODE}") from error
        raise ConfigError(f"cannot load the tokenizer of {model}: {error}. Download its files again.") from error
    if not tokenizer.chat_template:
        raise ConfigError(
            f"{model} has no chat template, so it is probably a base model. Choose its instruction-tuned release."
        )
    for with_system_turn in True, False:  # some templates refuse one
        chats = capitals.chats(with_system_turn)
        try:
            tokens = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, enable_thinking=False, return_dict=False
            )
        except Exception as error:
            refusal = error
        else:
            return chats, max(map(len, tokens))
    raise ConfigError(f"the chat template of {model} fails: {refusal}. Correct it, or choose another model.")


def _check_bridge(model: str, architecture: str) -> None:
    """In another process, since Megatron imports only on the portable stack."""
    if architecture in _KNOWN_TO_BRIDGE:
        return
    print(f"Asking Megatron-Bridge whether it can train a {architecture}.", file=sys.stderr)
    ask = (
        "import sys; from megatron.bridge import AutoBridge;"
        f"sys.exit(0 if sys.argv[1] in AutoBridge.list_supported_models() else {_NO_BRIDGE})"
    )
    answer = subprocess.run(
        [sys.executable, "-c", ask, architecture], env=portable_environment("cpu"), capture_output=True
    )
    if answer.returncode == _NO_BRIDGE:  # the job would show any other failure, with its log
        raise ConfigError(f"Megatron-Bridge cannot train {model}, a {architecture}. Choose a model of another family.")


def _check_shard(path: Path) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt"):
            pass
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{path} is not a whole safetensors file ({error}). Download it again; in a clone, run `git lfs pull`."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}. Download it again.") from error
    return fields if isinstance(fields, dict) else {}
