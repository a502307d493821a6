"""For VERL_USE_EXTERNAL_MODULES. Ranks on different Ray nodes of one machine become each other's remote peers."""

import ray

from verl_sglang_fast.import_hooks import after_import


@after_import("verl_sglang_fast.transport.device")
def _a_domain_for_each_node(module):
    module.nvlink_domain = lambda device: ray.get_runtime_context().get_node_id()
