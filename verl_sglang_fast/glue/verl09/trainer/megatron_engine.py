"""verl's Megatron trainer, with our offload and with an export that reads the parameters where they lie.

verl still says when a model is needed, by calling `to`. The model's store then decides what has to travel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor
from verl.utils.device import get_device_id, get_device_name
from verl.utils.megatron_utils import load_megatron_model_to_gpu, load_megatron_optimizer, offload_megatron_optimizer
from verl.workers.engine.megatron.transformer_impl import MegatronEngine

from verl_sglang_fast.errors import NotDirect, Unrecoverable
from verl_sglang_fast.glue.megatron.export import keep_adapter_on_device, skip_adapter_search, without_padding
from verl_sglang_fast.glue.megatron.offload import model_facts, optimizer_facts, tensors_of
from verl_sglang_fast.glue.megatron.optimizers import chained
from verl_sglang_fast.glue.megatron.param_gather import finish_param_gather
from verl_sglang_fast.glue.megatron.parameter_store import HostCopyStore, ReloadingStore
from verl_sglang_fast.glue.megatron.streamed_optimizer import StreamedOptimizer, stream_state
from verl_sglang_fast.glue.megatron.subclasses import as_plain_tensors, why_not_plain
from verl_sglang_fast.glue.verl09 import seams
from verl_sglang_fast.glue.verl09.trainer.engine import FastEngine, is_accelerator, meter
from verl_sglang_fast.glue.verl09.trainer.offload_mode import STREAMING_MODES
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.log import logger
from verl_sglang_fast.memory.job import OPTIMIZER, PARAMETERS
from verl_sglang_fast.offload.store import ModelStore, Use
from verl_sglang_fast.sender.trainer import ParameterStore, Trainer

_USES = {"eval": Use.SCORING, "train": Use.TRAINING}
"""By the trainer's `mode`."""


class FastMegatronEngine(FastEngine, MegatronEngine):
    _is_offload_param: bool
    _is_offload_optimizer: bool
    _training_depth = 0
    _has_stepped = False
    _streamed: Sequence[StreamedOptimizer] = ()
    _is_half_stepped = False

    def initialize(self) -> None:
        """Under `auto`, all that we can offload leaves the GPU until the budget has decided."""
        if self.offload_mode == "stock":
            super().initialize()
        else:
            with self._without_verls_offload():  # or it would pin copies of its own
                super().initialize()
            self._make_store()
            parameters_leave = self._is_offload_param
            self.to("cpu", model=parameters_leave, optimizer=self._is_offload_optimizer, grad=parameters_leave)
        if not self.vanilla_bridge:
            if self.peft_cls is None:
                skip_adapter_search(self.bridge)
            else:
                keep_adapter_on_device(self.bridge)
        if (
            self.peft_cls is not None
            and isinstance(self._parameter_store, HostCopyStore)
            and not self._is_offload_param
        ):
            self._parameter_store.pack_frozen()

    @contextmanager
    def train_mode(self, **kwargs: object) -> Iterator[object]:
        """The outermost one ends with whole parameters. The gathers between mini-batches still overlap."""
        with super().train_mode(**kwargs) as entered:
            self._training_depth += 1
            try:
                yield entered
            finally:
                self._training_depth -= 1
            if self._training_depth == 0 and self._has_stepped:
                self._has_stepped = False
                finish_param_gather(self.module)

    def optimizer_step(self, *args: object, **kwargs: object) -> object:
        self._check_whole()
        self._wait_for_transfers()
        self._has_stepped = True
        begun = [adam.begun for adam in self._streamed]
        try:
            return super().optimizer_step(*args, **kwargs)
        except BaseException:
            self._is_half_stepped = begun != [adam.begun for adam in self._streamed]
            raise

    def save_checkpoint(self, *args: object, **kwargs: object) -> None:
        if self.store is None:
            super().save_checkpoint(*args, **kwargs)
            return
        self._check_whole()
        self._wait_for_transfers()
        # An asynchronous save goes on reading host tensors, which the next offload would overwrite. Of what is on the
        # GPU, Megatron makes its own copy.
        is_away = OPTIMIZER in self.store.kinds and not self.store.device_bytes(OPTIMIZER)
        lends_optimizer = self.checkpoint_config.async_save and is_away
        if lends_optimizer:
            self.store.fetch_optimizer(Use.READING)
        self.store.fetch_model(Use.READING, gradients=True)
        with self._without_verls_offload(), ExitStack() as copies:
            if self.checkpoint_config.async_save:
                for adam in self._streamed:
                    copies.enter_context(adam.copied())
            super().save_checkpoint(*args, **kwargs)
        self._transfer("cpu", model=self._is_offload_param, optimizer=lends_optimizer, grad=False)

    def load_checkpoint(self, *args: object, **kwargs: object) -> None:
        if self.store is None:
            super().load_checkpoint(*args, **kwargs)
            return
        self._wait_for_transfers()
        self.store.fetch_model(Use.ANY, gradients=True)
        with self._without_verls_offload():
            super().load_checkpoint(*args, **kwargs)
        if self.checkpoint_mananager.should_load_optimizer:
            self._is_half_stepped = False
            for adam in self._streamed:
                adam.settle()
        self._transfer("cpu", model=self._is_offload_param, optimizer=self._is_offload_optimizer, grad=False)

    def get_per_tensor_param(self, base_sync_done: bool = False, **kwargs: object) -> tuple[Weights, object | None]:
        if self._parameter_store is None and self.store is None:
            verls: tuple[Weights, object | None] = super().get_per_tensor_param(base_sync_done=base_sync_done, **kwargs)
            return verls
        # verl would reload offloaded parameters to the GPU here, beside the engine's, and has no switch for that. See
        # https://github.com/verl-project/verl/blob/v0.9.1/verl/workers/engine/megatron/transformer_impl.py#L1040
        with seams.RELOAD_PARAMETERS.replaced(lambda *args, **kwargs: None):
            weights, peft_config = super().get_per_tensor_param(base_sync_done=base_sync_done, **kwargs)
        if self._parameter_store is None:
            only_adapter = base_sync_done and peft_config is not None
            return self._fetch_and_read(weights, frozen=not only_adapter), peft_config
        weights = self._read_in_place(weights, self._parameter_store)
        if not base_sync_done:  # for a checkpoint engine, whose libraries may not take host memory as the GPU's
            weights = ((name, tensor.clone()) for name, tensor in weights)
        return weights, peft_config

    def for_syncs(self) -> Trainer | NotDirect:
        if self._serves_adapter:
            return NotDirect("LoRA is served as an adapter")
        if self._parameter_store is None:
            return NotDirect("direct needs Megatron's DDP, and this trainer uses Megatron-FSDP")
        reason = why_not_plain(self.module)
        if reason:
            return NotDirect(reason)
        return Trainer(self.module, self.export, self._parameter_store)

    @property
    def _serves_adapter(self) -> bool:
        return self.peft_cls is not None and not self.model_config.lora.get("merge", False)

    @functools.cached_property
    def _parameter_store(self) -> ParameterStore | None:
        """None if only verl's own way can read the parameters."""
        if self._serves_adapter or not all(isinstance(chunk, DistributedDataParallel) for chunk in self.module):
            return None
        if why_not_plain(self.module):
            reload = functools.partial(load_megatron_model_to_gpu, self.module, load_grad=False)
            return ReloadingStore(self._is_offload_param, reload)
        return HostCopyStore(self.module, self._parameters_leave, torch.device(get_device_id()))

    def _parameters_leave(self) -> bool:
        return self._is_offload_param and not (self.store and self.store.keeps(PARAMETERS))

    def _read_in_place(self, weights: Weights, parameters: ParameterStore) -> Iterator[tuple[str, Tensor]]:
        weights = without_padding(weights, self.model_config.hf_config.get_text_config().vocab_size)
        with parameters.readable():
            yield from as_plain_tensors(weights) if isinstance(parameters, ReloadingStore) else weights

    def _fetch_and_read(self, weights: Weights, frozen: bool) -> Iterator[tuple[str, Tensor]]:
        """Only when they are read, since `auto` may send the parameters away between verl's call and that."""
        assert self.store is not None
        self.store.fetch_model(Use.READING, gradients=False, frozen=frozen)
        yield from weights

    def _make_store(self) -> None:
        auto = self.offload_mode == "auto"
        optimizer = self.optimizer
        obstacle = model_facts(self.module, trains=optimizer is not None).obstacle()
        if obstacle:
            if auto or self._is_offload_param or self._is_offload_optimizer:
                _say_verl_offloads("a Megatron model", obstacle)
            return
        may_stream = self.offload_mode in STREAMING_MODES
        obstacle = optimizer and optimizer_facts(optimizer, may_stream).obstacle()
        if obstacle:
            if auto or self._is_offload_optimizer:
                _say_verl_offloads("an optimizer", obstacle)
            optimizer = None
        device = torch.device(get_device_id())
        if optimizer is not None:
            self._streamed = stream_state(chained(optimizer), device)
        self.store = ModelStore(tensors_of(self.module, optimizer, device), device)
        if auto:  # so that verl always asks
            self._is_offload_param = True
            self._is_offload_optimizer |= optimizer is not None

    def _transfer(self, device: str, model: bool, optimizer: bool, grad: bool) -> None:
        if self.store is None:
            super()._transfer(device, model, optimizer, grad)
            return
        ours = optimizer and OPTIMIZER in self.store.kinds
        verls = optimizer and not ours and self.optimizer is not None
        if is_accelerator(device):
            use = _USES.get(self.mode, Use.ANY)
            if model:
                self.store.fetch_model(use, gradients=grad)
            if ours:
                self.store.fetch_optimizer(use)
            if verls:
                load_megatron_optimizer(self.optimizer)
        elif device == "cpu":
            if model:
                self.store.offload_model()
            if ours:
                self.store.offload_optimizer()
            if verls:
                offload_megatron_optimizer(self.optimizer)
        else:
            raise ValueError(f"a trainer can be on {get_device_name()} or on cpu, and not on {device}")

    def _check_whole(self) -> None:
        if self._is_half_stepped:
            raise Unrecoverable(
                "an error ended the optimizer's step after it had changed some weights, so this state can be neither "
                "saved nor trained on. Resume from the last checkpoint."
            )

    def _wait_for_transfers(self) -> None:
        if self.store is not None:
            with meter().waiting():
                self.store.finish()

    @contextmanager
    def _without_verls_offload(self) -> Iterator[None]:
        """Some of verl's methods call its own offload functions, and not `to`, unless these flags are off."""
        flags = self._is_offload_param, self._is_offload_optimizer
        self._is_offload_param = self._is_offload_optimizer = False
        try:
            yield
        finally:
            self._is_offload_param, self._is_offload_optimizer = flags


def _say_verl_offloads(what: str, reason: str) -> None:
    logger.warning("sglang_fast: verl offloads %s itself, as its offload flags say, because %s", what, reason)
