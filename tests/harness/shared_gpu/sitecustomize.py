"""With this folder on PYTHONPATH, all ranks of a job run on one GPU, whichever numbers Ray gives them."""

import contextlib
import os
import runpy
import sys
from pathlib import Path

_after = sys.path[[Path(folder).resolve() for folder in sys.path].index(Path(__file__).resolve().parent) + 1 :]
for _hidden in (Path(folder, "sitecustomize.py") for folder in _after):
    if _hidden.is_file():
        _theirs = runpy.run_path(str(_hidden))
        break

from verl_sglang_fast.import_hooks import after_import  # noqa: E402

VARIABLE = "CUDA_VISIBLE_DEVICES"
THE_GPU = os.environ["TEST_SHARED_GPU"]

# NCCL refuses two ranks on one GPU of one host, so each process is a host to it. They then talk over loopback.
os.environ["NCCL_HOSTID"] = str(os.getpid())
os.environ["NCCL_IB_DISABLE"] = "1"


def _tell_cuda_of_one_gpu(name, value, _putenv=os.putenv):
    """CUDA reads the C library's environment, and verl and Ray read Python's."""
    _putenv(name, THE_GPU if value and os.fsdecode(name) == VARIABLE else value)


os.putenv = _tell_cuda_of_one_gpu
if VARIABLE in os.environ:
    # A child inherits the C library's value, so a job in which every process must list several GPUs names them apart.
    os.environ[VARIABLE] = os.environ.get("TEST_LISTED_GPUS", os.environ[VARIABLE])


@after_import("torch.cuda")
def _every_number_is_that_gpu(cuda):
    set_device = cuda.set_device
    cuda.set_device = lambda device: set_device(0)
    cuda._parse_visible_devices = lambda: [] if os.environ.get(VARIABLE) == "" else [0]
    if card := int(os.environ.get("TEST_CARD_BYTES", "0")):  # each rank has a part of the GPU, as its own card
        cuda.mem_get_info = lambda device=None: (card - cuda.memory_reserved(0), card)


@after_import("sglang.srt.entrypoints.engine", "sglang.srt.managers.data_parallel_controller")
def _every_scheduler_gets_it(launcher):
    launcher.maybe_reindex_device_id = lambda number: contextlib.nullcontext(0)
