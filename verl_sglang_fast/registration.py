"""Register us with whichever verl is imported. It runs in every process that imports this package, so it is light."""

import importlib
import logging
import sys
from typing import Any


def register(verl: Any) -> None:
    """An unsupported verl gets the nearer line's hooks, which refuse it if our rollout is asked for."""
    try:
        importlib.import_module(
            f"verl_sglang_fast.integrations.verl.{'v05' if _release(verl) < (0, 7) else 'v09'}.patches"
        )
    except Exception:
        # verl would log this at DEBUG, and the user would see only "Unknown rollout mode".
        logger = logging.getLogger("verl_sglang_fast")
        logger.exception("verl-sglang-fast failed to load, so sglang_fast is unavailable")
        raise


def register_on_import() -> None:
    """A verl before 0.9 reads no entry points. Its `external_lib` imports this package, which must be enough."""
    verl = sys.modules.get("verl")
    if verl is None:  # by the time verl imports us, that import will do nothing
        from verl_sglang_fast.import_hooks import after_import

        after_import("verl")(lambda verl: register(verl) if _is_old(verl) else None)
        return
    if _is_old(verl):  # so the user asked for us, and this is the first chance to answer
        from verl_sglang_fast.versions import verl_refusal

        if refusal := verl_refusal(verl.__version__):
            raise ImportError(refusal)  # Ray could not send an error of ours, from a package that failed to import
    register(verl)


def _is_old(verl: Any) -> bool:
    return () < _release(verl) < (0, 9)


def _release(verl: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in getattr(verl, "__version__", "").split(".")[:2] if part.isdigit())
