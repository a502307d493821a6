"""Prints where the actor's parameters are as a sync to engines apart ends, and afterwards. verl imports it."""

from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.memory.job import PARAMETERS


@after_import("verl_sglang_fast.offload.store")
def _watch(module):
    after_sync = module.ModelStore.after_sync

    def told(store):
        before = bool(store.device_bytes(PARAMETERS))
        after_sync(store)
        print(f"on the device: {before}, then {bool(store.device_bytes(PARAMETERS))}", flush=True)

    module.ModelStore.after_sync = told
