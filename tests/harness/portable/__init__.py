"""The stand-ins that only tests need. The portable stack calls `activate` in place of its own where it is named."""

import importlib
import importlib.util
import os

from verl_sglang_fast.portable import environment

VARIABLES = {environment.SETUP: __name__}
REAL_TE = "TEST_REAL_TE"
"""If it is set, a run on the CPU builds Transformer Engine's own layers, and so cannot train."""


def activate(device):
    real_te = REAL_TE in os.environ
    environment.set_up(device, hides_te=not real_te)
    for name in ("old_mbridge", "cpu_te") if real_te else ("old_mbridge",):
        importlib.import_module(f"{__name__}.{name}")
