"""Imported once by the fork server, so that each test's workers and schedulers start at once."""

import importlib

from verl05.unregister import unregister

unregister()
for name in ("verl.workers.megatron_workers", "verl.workers.sharding_manager.megatron_sglang", "verl05.inspection"):
    importlib.import_module(name)
