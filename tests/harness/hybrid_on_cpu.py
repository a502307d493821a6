"""For VERL_USE_EXTERNAL_MODULES, or an import. Megatron's step for `optimizer_cpu_offload` then needs no GPU.

A job of the last release takes it too, so it imports only what that has.
"""

import sys
from itertools import chain

import torch

from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.portable.torch_proxy import allocate_on_host

_OFFLOADED = "is_offloaded"


@after_import("megatron.core.optimizer.cpu_offloading.hybrid_optimizer")
def count_all_tensors_as_the_gpus(hybrid_optimizer):
    """It sorts tensors by `is_cuda`. Only the copy that it has just made for the host is not, and offloaded masters."""

    def is_cuda(tensor):
        caller = sys._getframe(1)
        if getattr(tensor, _OFFLOADED, False):
            return False
        return caller.f_globals is vars(hybrid_optimizer) and not caller.f_locals.get("cpu_copy")

    torch.Tensor.is_cuda = property(is_cuda)
    allocate_on_host(hybrid_optimizer)


@after_import("verl.utils.megatron_utils")
def note_where_verl_puts_the_masters(utils):
    def noting(move, offloaded):
        def move_and_note(optimizer):
            move(optimizer)
            for each in getattr(optimizer, "chained_optimizers", [optimizer]):
                for master in chain(*getattr(each, "shard_fp32_from_float16_groups", ())):
                    if master is not None:
                        setattr(master, _OFFLOADED, offloaded)

        return move_and_note

    utils.offload_megatron_copy_params = noting(utils.offload_megatron_copy_params, True)
    utils.load_megatron_copy_params = noting(utils.load_megatron_copy_params, False)
