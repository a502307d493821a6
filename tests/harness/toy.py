"""A toy trainer and a toy engine in one process, joined by the real sender and receiver."""

import ctypes
import os
import threading

import torch
from torch import nn

from verl_sglang_fast.options import Options
from verl_sglang_fast.receiver.receiver import Receiver
from verl_sglang_fast.sender.sender import Sender
from verl_sglang_fast.sender.trainer import Trainer


class Holder(nn.Module):
    """Holds tensors as parameters. `loader(model, weights)` is its `load_weights`."""

    def __init__(self, tensors, loader=None):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self.loader = loader or copy_by_name
        self.real_loads = 0

    def load_weights(self, weights):
        self.real_loads += torch.utils._python_dispatch._get_current_dispatch_mode() is None
        self.loader(self, weights)


def copy_by_name(model, weights):
    for name, tensor in weights:
        getattr(model, name).data.copy_(tensor)


def raw_copy(target, source):
    """As a kernel that PyTorch does not see. It does nothing in a dry run."""
    if not source.is_meta:
        source = source.contiguous()
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


class ThreadRequest:
    def __init__(self, work):
        self._readable, writable = os.pipe()
        self._thread = threading.Thread(target=lambda: (work(), os.close(writable)))
        self._thread.start()

    def fileno(self):
        return self._readable

    def finish(self):
        self._thread.join()

    def close(self):
        self._thread.join()
        os.close(self._readable)


class Pair:
    post_processes = False
    process = None

    def __init__(self, source, engine, export=None, trainer=None, receiver=None, quantizer=None, **options):
        self.quantizer = quantizer
        self.source, self.engine = source, engine
        self.export = (lambda: export(source)) if export else source.named_parameters
        self.receiver = receiver or Receiver(engine)
        self.flushes, self.slept = [], False
        self.trainer = trainer or Trainer([source], self.export)
        self.sender = self.connect(**options)

    def connect(self, export=None, **options):
        sender = Sender(
            self.trainer, self, 1, Options(**options), torch.device("cpu"), quantizer=self.quantizer, export=export
        )
        sender.prepare()
        return sender

    def enter_receivers(self, tickets, flush_cache):
        self.flushes.append(flush_cache)
        in_the_callers_mode = torch.inference_mode(torch.is_inference_mode_enabled())
        return ThreadRequest(in_the_callers_mode(lambda: self.receiver.serve(*tickets)))

    def sleep_and_wake(self, *also):
        self.receiver.sleep_backup.save()
        for tensor in (*self.engine.parameters(), *also):
            tensor.untyped_storage().fill_(0xFF)
        self.receiver.sleep_backup.restore()
        self.slept = True

    def sync(self):
        slept, self.slept = self.slept, False
        return self.sender.sync(self.export(), slept)
