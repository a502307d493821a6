"""A `custom_weight_loader` through which tests reach each model of a real server. SGLang calls it for a draft too."""

import gc
import json
import time
from importlib import import_module
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from harness.faults import usage
from verl_sglang_fast.integrations.sglang import scheduler
from verl_sglang_fast.kernels.checksum import checksums
from verl_sglang_fast.layout.state import flat_storages
from verl_sglang_fast.receiver.receiver import Receiver
from verl_sglang_fast.versions import imported_version

LOADER = f"{__name__}.load"
_served = []


def load(model, named_tensors):
    answers, action, *details = json.loads(named_tensors[0][0])
    with open(answers, "a") as file, torch.no_grad():
        print(json.dumps(globals()[action](model, *details)), file=file)


def digests(model):
    return {name: digest.hex() for name, digest in checksums(flat_storages(model)).items()}


def load_in_one_call(model, file):
    model.load_weights(load_file(file, device=next(model.parameters()).device.type).items())


def memory_saver(model):
    return imported_version("torch-memory-saver")


def saved_in_sleep(model):
    receiver = scheduler._receivers.get(model)
    return receiver and receiver.sleep_backup.nbytes


def piecewise_graphs(model):
    """How many have been captured."""
    backends = [item for item in gc.get_objects() if type(item).__name__ == "CUDAPiecewiseBackend"]
    return sum(entry.cudagraph is not None for backend in backends for entry in backend.concrete_size_entries.values())


def holdings(model):
    return usage()


def bypass_sleep_hooks(model):
    """As a release would that no longer calls the functions that we wrap."""
    sleeping = import_module("sglang.srt.managers.scheduler_update_weights_mixin")
    sleeping._export_static_state, sleeping._import_static_state = lambda model: {}, lambda model, state: None


def let_a_helper_hold_the_cache(model):
    (pool,) = [item for item in gc.get_objects() if type(item).__name__ == "MLATokenToKVPool"]
    model.helper = SimpleNamespace(cache=pool.kv_buffer)


def delay_syncs(model, seconds):
    serve = Receiver.serve
    Receiver.serve = lambda *args: (_served.append(1), serve(*args), time.sleep(seconds))


def delayed_syncs(model):
    return len(_served)
