"""The stand-ins for verl 0.5 and the releases of its time, which run only on the CPU."""

import importlib
import os
from pathlib import Path

from verl_sglang_fast.portable import environment


def verl05_environment():
    variables = environment.portable_environment("cpu")
    variables["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[3])
    return variables | {environment.SETUP: __name__}


def activate(device):
    environment.hide_gpu_libraries(hides_te=True)
    for name in ("loopback", "ray_paths", "cpu_megatron", "cpu_pickling"):
        importlib.import_module(f"verl_sglang_fast.portable.{name}")
    for name in ("without_te", "cpu_sglang", "cpu_verl"):
        importlib.import_module(f"{__name__}.{name}")
