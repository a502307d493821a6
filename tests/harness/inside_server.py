"""A `custom_weight_loader` through which tests reach each model of a real server. SGLang calls it for a draft too."""

import gc
import json
import time
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import _get_current_dispatch_mode

from harness.faults import usage
from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.sglang import scheduler, seams
from verl_sglang_fast.kernels.checksum import checksums
from verl_sglang_fast.receiver.receiver import Receiver
from verl_sglang_fast.trace.state import flat_storages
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


def embed_an_image(model):
    """Returns whether SGLang still had its embedding."""
    from sglang.srt.mem_cache.multimodal_cache import EmbeddingResult

    cache = seams.IMAGE_EMBEDDINGS.get()
    had = cache.has(7)
    cache.set(7, EmbeddingResult(embedding=torch.ones(4)))
    return had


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


def is_the_noted_target(model):
    return [(runner.model is model, runner.is_draft_worker) for runner in scheduler._runners] == [(True, False)]


def rearrange_after_updates(model):
    """As a back end would whose step after loading is a kernel, which a dry run does not see."""
    layer = model.model.layers[0].mlp.down_proj

    def step(layer):
        if _get_current_dispatch_mode() is None:
            layer.weight.data.copy_(layer.weight.data.flip(0))

    layer.quant_method.process_weights_after_loading = step


def bypass_end_of_update_hook(model):
    setattr(*seams.END_UPDATE._owner_and_name(), lambda updater, run_post_load: None)


def refuses_to_run(model):
    try:
        model.forward()
    except (SyncError, TypeError) as error:
        return isinstance(error, SyncError)


def let_a_helper_hold_the_cache(model):
    (runner,) = scheduler._runners
    model.helper = SimpleNamespace(cache=runner.token_to_kv_pool.kv_buffer)


def delay_syncs(model, seconds):
    serve = Receiver.serve
    Receiver.serve = lambda *args: (_served.append(1), serve(*args), time.sleep(seconds))


def delayed_syncs(model):
    return len(_served)
