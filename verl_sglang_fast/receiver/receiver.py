"""One engine rank: it connects to its trainer rank and carries out commands until it is told to finish."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property

import msgspec
import torch
from torch import Tensor, nn

from verl_sglang_fast.errors import NotDirect, SyncError, describe, name_some
from verl_sglang_fast.kernels.pointers import PointerTable
from verl_sglang_fast.layout.manifest import Spec, Weights
from verl_sglang_fast.log import logger
from verl_sglang_fast.receiver.coverage import Coverage, start_of
from verl_sglang_fast.receiver.deltas import DeltaTables
from verl_sglang_fast.receiver.direct import CopyTables
from verl_sglang_fast.receiver.fp8 import check_blocks, check_precision
from verl_sglang_fast.receiver.guards import ForwardGuard
from verl_sglang_fast.receiver.inspection import inspect, poison, shows_poison
from verl_sglang_fast.receiver.loading import Loader
from verl_sglang_fast.receiver.post_processing import PostProcessingCheck
from verl_sglang_fast.receiver.sleep import SleepBackup
from verl_sglang_fast.receiver.stream import load_stream, read_to_host
from verl_sglang_fast.trace.dry_runs import Unsure
from verl_sglang_fast.trace.rebinding import bindings_of
from verl_sglang_fast.trace.state import flat_storages
from verl_sglang_fast.trace.watch import EngineWatch
from verl_sglang_fast.transport import messages as say
from verl_sglang_fast.transport.channel import Channel
from verl_sglang_fast.transport.device import device_id, host_id, synchronize, synchronize_all_streams
from verl_sglang_fast.transport.fence import Fence
from verl_sglang_fast.transport.ipc import Block, shared_memory
from verl_sglang_fast.transport.ring import slots_of

_FIRST_WRITES = (say.Poison, say.CopyInPlace, say.StartStream)
_LOADS_FOLLOWED = 2
"""A real load may rebind a tensor where its dry run does not, so the first ones are checked for that."""


class Receiver:
    def __init__(
        self, model: nn.Module, sleep_backup: Callable[..., SleepBackup] = SleepBackup, draft: nn.Module | None = None
    ) -> None:
        """`sleep_backup` is for an engine that knows better what its sleep must save. A `draft` saves itself."""
        self._model = model
        self._draft = draft
        self._device = next(model.parameters()).device
        self.sleep_backup = sleep_backup(model, self._device)
        self._starts = {part: start_of(part) for part in (model, draft) if part is not None}
        self._forward_guard = ForwardGuard(model)
        self._post_processing = PostProcessingCheck(self._fingerprints)
        self._watch: EngineWatch | None = None
        self._as_traced = self._may_rebind = True
        self._checked = False
        """Whether this request has had its `Check`."""
        self._loads = 0
        """Since the last dry run."""
        self._targets: list[Tensor] = []
        self._droppable: list[Tensor] = []
        self._poisoned: list[Tensor] = []
        self._tables: CopyTables | None = None
        self._deltas: DeltaTables | None = None
        self._memory = shared_memory(self._device)
        self._fence = Fence(self._device)
        self._shared: dict[tuple[bytes, int], Block] = {}
        self._ring: Block | None = None
        self._slots: list[Tensor] = []
        self._slot_pointers: list[PointerTable] = []
        self._adapter_follows = False
        self._adapter: dict[str, Tensor] | None = None

    def serve(self, ticket_json: str) -> None:
        """Errors go to the trainer, which raises them. To raise here kills SGLang's scheduler.

        It does so only if running requests would otherwise go on with half a sync: CUDA graphs bypass the guard.
        """
        channel = _connect(ticket_json, self._model)
        if channel is None:
            return
        wrote = beside_requests = self._checked = self._adapter_follows = False
        try:
            while not isinstance(command := channel.receive(), say.Finish):
                beside_requests |= isinstance(command, say.BesideRequests)
                if isinstance(command, _FIRST_WRITES) and not self._adapter_follows:
                    wrote = True
                    self._forward_guard.close()
                channel.send(self._carry_out(command, channel) or say.Done())
            self._coverage.complete()
            if wrote:
                self._forward_guard.open()
            if beside_requests:
                synchronize(self._device)  # their passes may run on another stream
            # SGLang flushes its cache and answers while the last copies run. Its own work queues behind them.
            channel.send(say.Finishing(self._fence.place()))
        except Exception as error:
            logger.exception("sglang_fast: the sync failed in this engine rank")
            with suppress(Exception):  # first, because the trainer frees its memory when it hears of the failure
                self._close_ring()
                self._map_only([])
            with suppress(SyncError):
                channel.send(say.Failure(describe(error)))
            if wrote and beside_requests:
                raise
        finally:
            channel.close()

    def commit(self, on_all_ranks: Callable[[bool], bool]) -> None:
        """Between two forward passes, write the staged delta: on all ranks of the engine, or on none.

        An error kills the scheduler, for which the other ranks then wait in vain. So no pass sees half a commit.
        """
        deltas = self._deltas
        tables = self._tables
        if not on_all_ranks(deltas is not None and deltas.is_staged and self._is_as_traced()):
            return
        assert deltas is not None and tables is not None
        synchronize_all_streams(self._device)  # the overlapped scheduler's last pass may still be running
        deltas.write()
        tables.copy_within()
        self._after_copies()
        self._coverage.complete()
        deltas.start_checksums()

    def take_adapter(self) -> dict[str, Tensor]:
        adapter = self._adapter
        self._adapter = None
        if not adapter:
            raise SyncError("this engine rank has received no LoRA adapter")
        return adapter

    @contextmanager
    def post_processing(self) -> Iterator[None]:
        """Put this around what the engine does to its weights after a request, if it does anything."""
        with self._post_processing.around_step():
            yield
        if self._post_processing.fault:
            self._forward_guard.close()

    @cached_property
    def _loader(self) -> Loader:
        return Loader(self._model, self._draft)

    @cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self._loader, self._starts, self._load_in_place)

    def _carry_out(self, command: say.Message, channel: Channel) -> say.Message | None:
        loader = self._loader
        match command:
            case say.FindQuantized(manifest):
                return say.FoundQuantized(loader.find_quantized(manifest))
            case say.TraceLoader(manifest):
                return self._trace_loader(manifest)
            case say.Check(slept):
                with self._closing_on_failure():
                    self.sleep_backup.confirm(slept)
                self._checked = True
                return say.Checked(self._is_as_traced())
            case say.BesideRequests():
                synchronize_all_streams(self._device)  # the overlapped scheduler's last pass may still be running
            case say.InstallDeltas() if loader.rearranged.names:
                return say.DeltasInstalled(f"the engine rearranges {name_some(loader.rearranged.names)} after loading")
            case say.InstallDeltas():
                self._deltas = DeltaTables(command, PointerTable.of(self._targets, self._device), self._device)
                return say.DeltasInstalled()
            case say.Install():
                self._tables = CopyTables(command, PointerTable.of(self._targets, self._device), self._device)
            case say.CopyInPlace() if not self._targets_are_intact():
                pass  # the trainer's early start, which would write memory that may now hold something else
            case say.CopyInPlace(blocks) if self._tables:
                self._tables.copy_in_place(command, self._map_only(blocks))
            case say.MergeInPlace(handle, nbytes) if self._tables:
                factors = self._memory.open(handle, nbytes)
                try:
                    self._tables.merge_in_place(factors)
                finally:
                    self._memory.close(factors)
            case say.Unmap():
                self._map_only([])
            case say.OpenRing(handle, slots, slot_bytes):
                self._ring = self._memory.open(handle, slots * slot_bytes)
                self._slots = slots_of(self._ring, slot_bytes, self._device)
                self._slot_pointers = [PointerTable.of([slot], self._device) for slot in self._slots]
            case say.Scatter(slot, number) if self._tables:
                self._tables.scatter(number, self._slot_pointers[slot])
            case say.Pack(slot, number) if self._tables:
                self._tables.pack(number, self._slot_pointers[slot])
            case say.Complete() if self._tables:
                self._tables.complete()
                self._after_copies()
                self.sleep_backup.dropped = []
            case say.AdapterFollows():
                self._adapter_follows = True
                self._adapter = None
            case say.StartStream() if self._adapter_follows:
                channel.send(say.Done())
                self._adapter = read_to_host(channel, self._slots)
            case say.StartStream():
                channel.send(say.Done())
                self._load(channel)
            case say.CloseRing():
                self._close_ring()
            case say.Poison(sleep_drops):
                self._poisoned = [*self._droppable, *(self.sleep_backup.dropped if sleep_drops else ())]
                poison(self._poisoned)
            case say.Inspect(with_digests):
                poisoned = self._poisoned
                self._poisoned = []
                return inspect(loader.model, self._targets, poisoned, self.sleep_backup.unlisted, with_digests)
            case say.WatchPostProcessing():
                self._post_processing.watch()
            case say.ConfirmPostProcessing():
                with self._closing_on_failure():
                    self._post_processing.confirm()
            case _:
                raise SyncError(f"the trainer sent {type(command).__name__} out of turn")
        return None

    def _trace_loader(self, manifest: list[Spec]) -> say.LoaderTraced:
        self._targets = []
        self._droppable = []
        self._tables = None
        if self._deltas is not None:
            self._deltas.close()
        self._deltas = None
        self._watch = None
        self._as_traced = True
        self._may_rebind = True
        self._loads = 0
        self._map_only([])
        self.sleep_backup.drop([], lambda: False)
        loader = self._loader
        model = self._loader.model
        try:
            with loader.rearranged.as_built():
                trace = loader.trace(manifest)
                check_precision(trace)
                check_blocks(model, trace, manifest)
        except NotDirect as obstacle:
            loader.rearranged.check_written(None)
            uncovered = say.Uncovered()
            if isinstance(obstacle, Unsure):
                check_precision(obstacle.trace)
                uncovered = self._coverage.examine(obstacle.trace, manifest)
            return say.LoaderTraced({}, str(obstacle), uncovered, [], self.sleep_backup.nbytes)
        uncovered = self._coverage.examine(trace, manifest)
        droppable = [name for name in trace.overwritten if shows_poison(trace.targets[name])]
        self._targets = list(trace.targets.values())
        self._droppable = [trace.targets[name] for name in droppable]
        self._may_rebind = bool(trace.rebound or trace.copied_back)
        self._watch = EngineWatch(model, self._targets, trace.inputs)
        self.sleep_backup.drop(self._droppable, self._watch.intact)
        elsewhere = [name for name, flat in trace.targets.items() if flat.device != self._device]
        problem = trace.obstacle or (
            f"the engine keeps {name_some(elsewhere)} off {self._device}" if elsewhere else None
        )
        wanted = loader.derived.left_to_copies(trace)
        return say.LoaderTraced(wanted, problem, uncovered, droppable, self.sleep_backup.nbytes)

    def _fingerprints(self) -> dict[str, bytes]:
        model = self._loader.model
        digests = inspect(model, self._targets, [], self.sleep_backup.unlisted, with_digests=True).digests
        for name, flat in flat_storages(model).items():  # CUDA graphs would go on reading a tensor's old memory
            digests[name] = digests.get(name, b"") + b"%d" % flat.data_ptr()
        return digests

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except SyncError:
            self._forward_guard.close()
            raise

    def _load(self, channel: Channel) -> None:
        self._coverage.before_load()
        load_stream(self._load_in_place, channel, self._slots, self._device)
        self._loads += 1
        self.sleep_backup.dropped = []

    def _load_in_place(self, weights: Weights) -> None:
        model = self._loader.model
        before = bindings_of(model) if self._may_rebind or self._loads < _LOADS_FOLLOWED else None
        with torch.no_grad():
            self._loader.load(weights)
        if before is not None and before.copy_back(bindings_of(model)):
            self._may_rebind = True
        self._renew_caches()

    def _is_as_traced(self) -> bool:
        self._as_traced = self._as_traced and (self._watch is None or self._watch.unchanged())
        return self._as_traced

    def _after_copies(self) -> None:
        self._loader.after_copies()
        self._renew_caches()

    def _renew_caches(self) -> None:
        for start in self._starts.values():
            start.passes.renew_caches(self._targets)

    def _targets_are_intact(self) -> bool:
        """An early start needs only the test by which sleep drops them. The rest of `Check` runs beside its copies."""
        if self._as_traced and not self._checked and self._watch is not None:
            self._as_traced = self._watch.intact()
        return self._as_traced

    def _map_only(self, wanted: list[tuple[bytes, int]]) -> list[Block]:
        """Mapping a whole model takes milliseconds, so a resident trainer's memory stays mapped between syncs."""
        for key in self._shared.keys() - set(wanted):
            self._memory.close(self._shared.pop(key))
        for key in wanted:
            if key not in self._shared:
                self._shared[key] = self._memory.open(*key)
        return [self._shared[key] for key in wanted]

    def _close_ring(self) -> None:
        """While a block is mapped here, the trainer cannot really free it."""
        ring = self._ring
        self._ring = None
        self._slots = []
        self._slot_pointers = []
        if ring is not None:
            self._memory.close(ring)


def refuse(ticket_json: str, model: nn.Module, error: Exception) -> None:
    """Tell the trainer why this rank has no receiver. It never raises."""
    logger.error("sglang_fast: this engine rank could not set up its receiver", exc_info=error)
    channel = _connect(ticket_json, model)
    if channel is not None:
        with closing(channel), suppress(SyncError):
            channel.send(say.Failure(f"could not set up its receiver: {describe(error)}"))


def _connect(ticket_json: str, model: nn.Module) -> Channel | None:
    try:
        device = device_id(next(model.parameters()).device)
        ticket = msgspec.json.decode(ticket_json, type=say.Ticket)
        endpoint = pick_endpoint(ticket, host_id(), device)
        channel = Channel.connect(endpoint.address, ticket.timeout_s)
        channel.send(say.Hello(endpoint.token, device))
    except Exception:
        logger.exception("sglang_fast: this engine rank could not reach its trainer rank")
        return None
    return channel


def pick_endpoint(ticket: say.Ticket, host: str, device: str) -> say.Endpoint:
    """The trainer rank on this host and device. Rank order decides only where that does not."""
    here = [endpoint for endpoint in ticket.endpoints if (endpoint.host, endpoint.device) == (host, device)]
    return here[0] if len(here) == 1 else ticket.endpoints[ticket.rank]
