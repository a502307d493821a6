"""Register us with whichever verl is imported. It runs in every process that imports this package, so it is light."""

import importlib
import logging
import sys


def register() -> None:
    """An unsupported verl gets the nearer integration's hooks, which refuse it if our rollout is asked for."""
    try:
        from verl_sglang_fast.packages import verl_has_sharding_managers

        line = "verl05" if verl_has_sharding_managers() else "verl09"
        importlib.import_module(f"verl_sglang_fast.glue.{line}.hooks")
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

        after_import("verl")(_register_unless_verl_does)
        return
    from verl_sglang_fast.packages import verl_loads_plugins

    if not verl_loads_plugins():  # so the user asked for us, and this is the first chance to answer
        from verl_sglang_fast.versions import verl_refusal

        refusal = verl_refusal(getattr(verl, "__version__", None))
        if refusal:
            raise ImportError(refusal)  # Ray could not send an error of ours, from a package that failed to import
    register()


def _register_unless_verl_does(_: object) -> None:
    from verl_sglang_fast.packages import verl_loads_plugins

    if not verl_loads_plugins():
        register()
