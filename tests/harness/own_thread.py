"""For VERL_USE_EXTERNAL_MODULES. Each worker writes down on which stack, and on which GPU, our code runs in it."""

import ctypes
import functools
import json
import os
import threading
from pathlib import Path

from verl_sglang_fast.import_hooks import after_import

RECORD = "TEST_THREADS"
"""The variable that names the file."""
NEEDED_KIB = 1024
"""NCCL's start takes 513 on a host of eight B200s."""
WATCHED = {
    "glue.verl09.rollout.workers": ["own_gpu", "trainers_by_role"],
    "glue.verl09.rollout.adapter": ["FastServerAdapter.last_switch"],
    "offload.offloader": ["Offloader.after_sleep"],
    "sender.sender": ["Sender.prepare", "Sender.sync"],
    "transport.exchange_group": ["ExchangeGroup.connect"],
}
_STACK_POINTER = 160
"""Its offset in `ucontext_t`, on x86-64."""
_chosen = threading.local()


def stack_kib():
    """What is left of this thread's stack. 0 if the call is on some other stack, such as a fiber's."""
    libc = ctypes.CDLL(None)
    libc.pthread_self.restype = ctypes.c_void_p
    attributes, registers = ctypes.create_string_buffer(256), ctypes.create_string_buffer(4096)
    lowest, size = ctypes.c_uint64(), ctypes.c_uint64()
    libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes)
    libc.pthread_attr_getstack(attributes, ctypes.byref(lowest), ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    libc.getcontext(registers)
    left = ctypes.c_uint64.from_buffer(registers, _STACK_POINTER).value - lowest.value
    return left >> 10 if 0 < left < size.value else 0


def whereabouts(actor=None):
    """As in CUDA, a thread that has chosen no GPU is on the first."""
    return {"stack_kib": stack_kib(), "gpu": getattr(_chosen, "gpu", 0), "own_gpu": int(os.environ["LOCAL_RANK"])}


def check_calls(file, but_for=()):
    """Gives the GPUs on which there were any."""
    calls = [json.loads(line) for line in Path(file).read_text().splitlines()]
    expected = {name for names in WATCHED.values() for name in names} - set(but_for)
    assert {call["name"] for call in calls} >= expected
    assert [call for call in calls if call["stack_kib"] < NEEDED_KIB or call["gpu"] != call["own_gpu"]] == []
    return {call["gpu"] for call in calls}


def _note_each_threads_gpu(worker_module):
    """The CPU has no current device, and ranks that share a GPU all have the same."""
    device = worker_module.get_torch_device()
    set_device = device.set_device

    def noting(gpu):
        if isinstance(gpu, int):
            vars(_chosen).setdefault("gpu", gpu)
        set_device(gpu)

    device.set_device = noting


def _watch(names, module):
    for name in names:
        kind, _, attribute = name.rpartition(".")
        owner = getattr(module, kind) if kind else module
        setattr(owner, attribute, _witnessed(name, getattr(owner, attribute)))


def _witnessed(name, function):
    @functools.wraps(function)
    def witnessed(*args, **kwargs):
        with open(os.environ[RECORD], "a") as file:
            file.write(json.dumps({"name": name, **whereabouts()}) + "\n")
        return function(*args, **kwargs)

    return witnessed


if RECORD in os.environ:
    after_import("verl.single_controller.base.worker")(_note_each_threads_gpu)
    for _module, _names in WATCHED.items():
        after_import(f"verl_sglang_fast.{_module}")(functools.partial(_watch, _names))
