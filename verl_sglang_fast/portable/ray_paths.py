"""Let Ray start its workers from a folder with any name."""

from __future__ import annotations

import shlex
import sys
from typing import Any

from verl_sglang_fast.import_hooks import after_import


@after_import("ray._private.runtime_env.context")
def _quote_the_interpreter(module: Any) -> None:
    """Ray pastes the interpreter's path into a shell command as it is."""
    start = module.RuntimeEnvContext.exec_worker

    def exec_worker(context: Any, *args: Any, **kwargs: Any) -> None:
        if context.py_executable == sys.executable:
            context.py_executable = shlex.quote(sys.executable)
        start(context, *args, **kwargs)

    module.RuntimeEnvContext.exec_worker = exec_worker
