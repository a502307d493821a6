"""On PYTHONPATH, this reaches every Python process of a run, also those that Ray and SGLang start."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))

# This file hides any other sitecustomize, so it runs the next one on the path.
_hidden = importlib.machinery.PathFinder.find_spec(
    "sitecustomize", [p for p in sys.path if os.path.abspath(p) != _here]
)
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

# Python only prints an error from here and carries on, which would leave Ray free to probe the network.
if importlib.util.find_spec("verl_sglang_fast") is not None:
    try:
        from verl_sglang_fast.portable.environment import activate

        activate()
    except Exception as error:
        sys.exit(f"verl-sglang-fast could not set up its portable stack: {error!r}")
