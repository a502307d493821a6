"""The `verl.plugins` entry point. verl imports it in the middle of `import verl`, in every process."""

import logging

try:
    import verl_sglang_fast.glue.verl09.patches  # noqa: F401
except Exception:
    # verl would log this at DEBUG, and the user would see only "Unknown rollout mode".
    logging.getLogger("verl_sglang_fast").exception("verl-sglang-fast failed to load, so sglang_fast is unavailable")
    raise
