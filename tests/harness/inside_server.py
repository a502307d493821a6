"""A `custom_weight_loader` through which tests reach each model of a real server. SGLang calls it for a draft too."""

import json
import time

import torch
from safetensors.torch import load_file

from harness.faults import usage
from verl_sglang_fast.layout.learn import flat_storages
from verl_sglang_fast.receiver.receiver import Receiver
from verl_sglang_fast.transport.checksum import checksums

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


def holdings(model):
    return usage()


def delay_syncs(model, seconds):
    serve = Receiver.serve
    Receiver.serve = lambda *args: (_served.append(1), serve(*args), time.sleep(seconds))


def delayed_syncs(model):
    return len(_served)
