"""Turn the portable stack on in child processes."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from pathlib import Path

from verl_sglang_fast.errors import ConfigError

_DEVICE = "VERL_SGLANG_FAST_PORTABLE"
AUTHKEY = "VERL_SGLANG_FAST_AUTHKEY"
RUN_ID = "VERL_SGLANG_FAST_RUN"
SETUP = "VERL_SGLANG_FAST_PORTABLE_SETUP"
"""It may name a module whose `activate` runs in place of `set_up`."""

ABSENT_GPUS = ",".join(str(number) for number in range(100, 108))
"""Ray hands out no more logical GPUs than are listed, and these numbers still hide every real one."""
_GPU_LIBRARIES = (
    *("apex", "amp_C", "fused_weight_gradient_mlp_cuda"),
    *("flash_attn", "flash_attn_3", "flash_attn_interface"),
    *("causal_conv1d", "fla", "mamba_ssm"),
)
"""Megatron, verl and transformers call the kernels of these whenever they can import them, GPU or not."""


def portable_environment(device: str) -> dict[str, str]:
    """This process's environment, changed for a run on "cpu" or "cuda" that stays on this machine."""
    import secrets

    if device == "cuda" and " " in sys.prefix:
        raise ConfigError(
            f"SGLang loads its memory saver through LD_PRELOAD, which cannot hold the space in {sys.prefix}. "
            "Set up the project in a folder whose path has none."
        )
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    for name in ("RAY_ADDRESS", "PYTHONDONTWRITEBYTECODE"):  # each of a dozen processes would compile the stack again
        env.pop(name, None)
    site = str(Path(__file__).with_name("site"))
    env.update(
        {
            _DEVICE: device,
            RUN_ID: secrets.token_hex(8),
            "PYTHONPATH": os.pathsep.join(filter(None, [site, env.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes Ray's address the loopback one
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "TORCHDYNAMO_DISABLE": "1",  # compiling takes longer than these runs
        }
    )
    if device == "cpu":
        env.update(
            {
                AUTHKEY: secrets.token_hex(16),
                "OMP_NUM_THREADS": "1",
                "VERL_PLATFORM": "cpu",
                "VERL_DISABLE_TRITON_FP8": "1",
                "VERL_ENGINE_DEVICE": "cuda",  # verl lists its Megatron engine only under this name
            }
        )
        if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            env["CUDA_VISIBLE_DEVICES"] = ABSENT_GPUS
    return env


def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def sglang_arguments(device: str) -> dict[str, object]:
    """Settings under which SGLang starts quickly and needs no kernels beyond PyTorch's and Triton's."""
    common: dict[str, object] = {"sampling_backend": "pytorch", "grammar_backend": "none"}
    if device == "cuda":
        return {**common, "attention_backend": "triton", "disable_piecewise_cuda_graph": True}
    return {
        **common,
        "device": "cpu",
        "attention_backend": "torch_native",
        "disable_overlap_schedule": True,
        "sleep_on_idle": True,  # otherwise each scheduler spins on a core that the trainer needs
    }


def activate() -> None:
    """Set the import hooks. It runs at interpreter start-up, so the modules below import nothing heavy."""
    device = os.environ.get(_DEVICE)
    if device is None:
        return
    if SETUP in os.environ:
        importlib.import_module(os.environ[SETUP]).activate(device)
    else:
        set_up(device)


def set_up(device: str, hides_te: bool = True) -> None:
    modules = ["loopback", "ray_paths", "torch_adam"]
    if device == "cpu":
        hide_gpu_libraries(hides_te)
    has_te = importlib.util.find_spec("transformer_engine") is not None
    if not has_te:
        modules.append("without_te")
    if device == "cpu" or not has_te:
        modules.append("without_extras")
    if device == "cpu":
        modules += ["cpu_megatron", "cpu_pickling", "cpu_sglang", "cpu_verl"]
    for name in modules:
        importlib.import_module(f"{__package__}.{name}")


def hide_gpu_libraries(hides_te: bool) -> None:
    """Python takes None in `sys.modules` to mean that a package is not installed."""
    packages = [*_GPU_LIBRARIES, "transformer_engine"] if hides_te else _GPU_LIBRARIES
    sys.modules.update(dict.fromkeys(packages))  # type: ignore[arg-type]


MEGATRON_WITHOUT_FUSIONS = dict.fromkeys(
    ("apply_rope_fusion", "gradient_accumulation_fusion", "moe_permute_fusion"), False
)
"""Transformer settings that turn off the kernels of Transformer Engine and Apex."""
