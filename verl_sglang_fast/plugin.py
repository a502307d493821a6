"""Registers us with whichever verl is imported. verl 0.9 gets here in the middle of `import verl`, in every process."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def _showing_errors() -> Iterator[None]:
    try:
        yield
    except Exception:
        # verl would log this at DEBUG, and the user would see only "Unknown rollout mode".
        logger = logging.getLogger("verl_sglang_fast")
        logger.exception("verl-sglang-fast failed to load, so sglang_fast is unavailable")
        raise


def _release(verl: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in getattr(verl, "__version__", "").split(".")[:2] if part.isdigit())


def _register(verl: Any) -> None:
    """An unsupported verl gets the nearer line's hooks, which refuse it if our rollout is asked for."""
    with _showing_errors():
        importlib.import_module(f"verl_sglang_fast.glue.{'verl05' if _release(verl) < (0, 7) else 'verl09'}.patches")


def _refuse_an_unsupported_old_verl(verl: Any) -> None:
    """Before 0.9, verl imports us only because the user asked, and this is the first chance to answer."""
    if () < _release(verl) < (0, 9):
        from verl_sglang_fast.versions import verl_refusal

        if refusal := verl_refusal(verl.__version__):
            raise ImportError(refusal)  # Ray could not send an error of ours, from a package that failed to import


_refuse_an_unsupported_old_verl(sys.modules.get("verl"))
with _showing_errors():
    from verl_sglang_fast.import_hooks import after_import
after_import("verl")(_register)
