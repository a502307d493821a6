"""On PYTHONPATH, this reaches every Python process of a run, also those that Ray and SGLang start."""

import importlib.machinery
import importlib.util
import os
import sys

_OURS = os.path.join("verl_sglang_fast", "portable", "site")

# This file hides any other sitecustomize, so it runs the next one on the path. Not that of another copy of this
# package, such as a clone beside an installed one: the two would run each other without end.
_hidden = importlib.machinery.PathFinder.find_spec(
    "sitecustomize", [p for p in sys.path if not os.path.abspath(p).endswith(_OURS)]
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
