"""One rank of SGLang's real model class, with real process groups, entered through our real loader."""

import threading
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from safetensors.torch import load_file
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.distributed import init_distributed_environment, set_custom_all_reduce
from sglang.srt.model_loader.loader import DummyModelLoader
from sglang.srt.plugins import load_plugins

from harness.faults import signal_at_second_call, usage
from harness.oracle import bits, tensors_of
from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.glue.sglang import plugin, process_state, scheduler, seams
from verl_sglang_fast.glue.sglang.arguments import make_server_args, with_our_server_args
from verl_sglang_fast.portable.environment import sglang_arguments
from verl_sglang_fast.receiver import stream
from verl_sglang_fast.receiver.direct import CopyTables
from verl_sglang_fast.transport.ipc import shared_memory


class EngineRank:
    def __init__(self, device, folder, layout, rank, store, door):
        self.device = device
        arguments = {**sglang_arguments(device), "tp_size": layout.tp, "ep_size": layout.ep, **layout.extra}
        self.server_args = make_server_args(model_path=str(folder), **with_our_server_args(arguments))
        process_state.publish(self.server_args, rank)
        set_custom_all_reduce(False)  # it needs a GPU for each rank
        init_distributed_environment(layout.tp, rank, f"file://{store}", local_rank=0, backend="gloo")
        process_state.make_groups(self.server_args)
        self.config = process_state.set_up_attention(self.server_args)
        plugin.enable()
        load_plugins()
        self.pool = torch.cuda.MemPool() if device == "cuda" else None  # as the memory saver has
        with torch.cuda.use_mem_pool(self.pool) if self.pool else nullcontext():
            self.model = self._build()
            self.unlisted = torch.arange(1000.0, device=device)
        self.addresses = {name: tensor.data_ptr() for name, tensor in tensors_of(self.model).items()}
        self.expected, self.idle = {}, threading.Event()
        threading.Thread(target=self._answer, args=(door,), daemon=True).start()

    def _build(self):
        loader = DummyModelLoader(LoadConfig(load_format="dummy"))
        return loader.load_model(model_config=self.config, device_config=DeviceConfig(self.device))

    def _answer(self, door):
        while True:
            ticket = door.recv()
            self.idle.clear()
            self._call_loader([(ticket, None)])
            self.idle.set()
            door.send(None)

    def _call_loader(self, named_tensors):
        scheduler.load(self.model, named_tensors)

    def _weights_in(self, folder):
        return load_file(Path(folder, "model.safetensors"), device=self.device).items()

    def load_reference(self, folder):
        """The oracle: a fresh engine, loaded in one call."""
        fresh = self._build()
        fresh.load_weights(self._weights_in(folder))
        self.expected[folder] = {name: bits(tensor) for name, tensor in tensors_of(fresh).items()}

    def wrong(self, folder):
        """Tensors that differ from the oracle's, or that have moved, which would break CUDA graphs."""
        now, expected = tensors_of(self.model), self.expected[folder]
        wrong = [
            name
            for name in now.keys() | expected.keys()
            if not torch.equal(bits(now[name]), expected[name]) or now[name].data_ptr() != self.addresses[name]
        ]
        return sorted(wrong) + ([] if self.unlisted.tolist() == list(range(1000)) else ["unlisted"])

    def sleep_and_wake(self):
        """As the scheduler does it. Every byte of the model is garbage in between."""
        state = seams.BEFORE_SLEEP.get()(self.model)
        for tensor in [*tensors_of(self.model).values(), *([self.unlisted] if self.pool else [])]:
            tensor.untyped_storage().fill_(0xFF)
        seams.AFTER_WAKING.get()(self.model, state)

    def flip_a_bit(self, name):
        data = tensors_of(self.model)[name].data.view(-1).view(torch.uint8)
        data[len(data) // 2] ^= 1

    def rebind(self, name):
        """As some of SGLang's own code does."""
        parameter = self.model.get_parameter(name)
        parameter.data = parameter.data.clone()
        self.addresses[name] = parameter.data_ptr()

    def kept_bytes(self):
        return scheduler._receivers[self.model].sleep_backup.nbytes

    def parameter_bytes(self):
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def fused_shared_experts(self):
        return self.model.num_fused_shared_experts

    def scatter_late(self, seconds):
        scatter = CopyTables.scatter
        CopyTables.scatter = lambda *args: (time.sleep(seconds), scatter(*args))

    def skip_a_round(self):
        scatter = CopyTables.scatter
        CopyTables.scatter = lambda program, number, slot: scatter(program, number, slot) if number else None

    def signal_self_mid_sync(self, number):
        for kind, method in ((CopyTables, "scatter"), (stream._Reader, "_unpack")):
            signal_at_second_call(kind, method, number)

    def refuses_to_run(self):
        assert self.idle.wait(60)
        try:
            self.model.forward()
        except (SyncError, TypeError) as error:
            return isinstance(error, SyncError)

    def deny_ipc(self):
        def deny(*args):
            raise PermissionError("Operation not permitted")

        shared_memory(next(self.model.parameters()).device).open = deny

    def hide_the_plugins_work(self, hidden):
        """As if SGLang had failed to run it."""
        names = "_sglang_fast_start", "_hidden"
        vars(self.model)[names[hidden]] = vars(self.model).pop(names[not hidden])

    def permute_experts_after_loading(self):
        def permute(layer):
            layer.w2_weight.data.copy_(layer.w2_weight.data.flip(0))

        self.model.model.layers[1].mlp.experts.quant_method.process_weights_after_loading = permute

    def usage(self):
        return usage()

    def reserved(self, emptied=False):
        if emptied:
            torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def break_loader(self):
        def load_weights(weights):
            next(iter(weights))
            raise KeyError("no such weight")

        self.model.load_weights = load_weights
