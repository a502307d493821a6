"""On PYTHONPATH, this reaches every Python process of the user's script."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_here = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, folder: str) -> ModuleType:
    """By its file, and under no name by which the script could import it."""
    spec = importlib.util.spec_from_file_location(f"_sglang_fast_{name}", os.path.join(folder, f"{name}.py"))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _wrap_hydra(hydra: Any) -> None:
    hydra.run_job = functools.partial(_job.run_job, hydra.run_job)
    hydras_compose = hydra.Hydra.compose_config

    @functools.wraps(hydras_compose)
    def compose_config(*args: object, **kwargs: object) -> object:
        return _job.compose_config(_overrides.compose_call_leniently, hydras_compose, *args, **kwargs)

    hydra.Hydra.compose_config = compose_config


# This file hides any other sitecustomize, so it runs the next one on the path.
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _here]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

_job = _load("hydra_job", _here)
_job.stop_a_submission(getattr(sys, "orig_argv", sys.argv))
_overrides = _load("old_overrides", _here)
_hooks = _load("import_hooks", os.path.dirname(_here))
_hooks.after_import("hydra._internal.hydra")(_wrap_hydra)
_hooks.after_import("ray")(_job.guard_ray)
