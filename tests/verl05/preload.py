"""Imported once by the fork server, so that each test's workers and schedulers start at once."""

import importlib
import os
import tempfile

from verl05.unregister import unregister

unregister()
for name in ("verl.workers.megatron_workers", "verl.workers.sharding_manager.megatron_sglang", "verl05.inspection"):
    importlib.import_module(name)

# verl seeds the generator from which SGLang draws its ports, and so the name of the file in which its ranks meet.
tempfile.tempdir = os.curdir  # each test has a working directory of its own
