"""Let Ray start its workers from a folder with any name."""

from __future__ import annotations

import shlex
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from verl_sglang_fast.import_hooks import after_import

if TYPE_CHECKING:
    from ray._private.runtime_env.context import RuntimeEnvContext


@after_import("ray._private.runtime_env.context")
def _quote_the_interpreter(module: ModuleType) -> None:
    """Ray pastes the interpreter's path into a shell command as it is."""
    start = module.RuntimeEnvContext.exec_worker

    def exec_worker(context: RuntimeEnvContext, *args: object, **kwargs: object) -> None:
        if context.py_executable == sys.executable:
            context.py_executable = shlex.quote(sys.executable)
        start(context, *args, **kwargs)

    module.RuntimeEnvContext.exec_worker = exec_worker
