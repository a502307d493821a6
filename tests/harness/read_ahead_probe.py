"""Prints how many bytes each comparison finds on the device already. verl imports it."""

from verl_sglang_fast.import_hooks import after_import


@after_import("verl_sglang_fast.offload.read_ahead")
def _watch(module):
    take = module.ReadAhead.take

    def told(self, host):
        arrived = take(self, host)
        print(f"read ahead: {len(arrived)} of {len(host)}", flush=True)
        return arrived

    module.ReadAhead.take = told
