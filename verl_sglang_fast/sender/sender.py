"""One rank of a sync: trace both models, take `direct` if it can be proved, and otherwise `stream`.

The ranks agree three times in a sync, and twice in waking.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from verl_sglang_fast.errors import NotDirect, SyncError
from verl_sglang_fast.layout.dtypes import dtype_name
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.log import logger
from verl_sglang_fast.options import PREFIX, Options
from verl_sglang_fast.schedule.tiles import find_tiles
from verl_sglang_fast.schedule.topology import Topology
from verl_sglang_fast.sender.connection import Engine, EngineConnector
from verl_sglang_fast.sender.direct.copy_schedule import CopySchedule
from verl_sglang_fast.sender.direct.sources import IpcExport
from verl_sglang_fast.sender.export import ExportTracer
from verl_sglang_fast.sender.fp8 import Quantizer
from verl_sglang_fast.sender.paths import DirectPath, ProofFailed, load_by_stream, write_by_stream
from verl_sglang_fast.sender.stream import send_stream
from verl_sglang_fast.sender.stream_apart import StreamApart
from verl_sglang_fast.sender.sync import LoaderTrace, Setup, Sync, SyncReport
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.transport import messages as say
from verl_sglang_fast.transport.device import host_id, synchronize, synchronize_all_streams
from verl_sglang_fast.transport.exchange_group import ExchangeGroup, describe_speeds
from verl_sglang_fast.transport.nccl_memory import USUAL_ROOM
from verl_sglang_fast.transport.rank_group import RankGroup


class Sender:
    """Every rank of the group makes one and calls its methods in the same order."""

    def __init__(
        self,
        trainer: Trainer | NotDirect,
        engine: Engine | None,
        engine_size: int,
        options: Options,
        device: torch.device,
        group: RankGroup | None = None,
        quantizer: Quantizer | None = None,
        exchange_room: int = USUAL_ROOM,
        export: ExportTracer | None = None,
    ) -> None:
        """In place of a trainer that cannot be traced, pass the reason. An engine in FP8 needs a `quantizer`.

        A rank that only sends has no `engine`, and one that only receives has `NO_TRAINER`.
        `exchange_room` is the GPU memory that the budget has set aside for the channels to local peers.
        `export` is this trainer's, if it has been traced ahead.
        """
        self._quantizer = quantizer
        self._trainer = trainer
        self._readable = trainer.store.readable if isinstance(trainer, Trainer) else nullcontext
        self._options = options
        self._device = device
        self._group = group = group or RankGroup(options.timeout_s)
        self._export = export or ExportTracer(trainer, group, device)
        with group.raise_on_all_ranks() as post_processes:
            post_processes.value = engine is not None and engine.post_processes
            self._topology = Topology(group.all_gather(host_id()), group.world.trainer_ranks, group.world.rollout_ranks)
            self._connector = EngineConnector(group, engine, engine_size, options.timeout_s, device)
        self._stream_apart = StreamApart(group, device) if self._topology.apart else None
        self._setup = Setup(group, self._topology, options, device, quantizer, self._stream_apart or send_stream)
        self._peers = ExchangeGroup(group, device, exchange_room)
        self._post_processes = bool(post_processes.value)
        self._post_processing_checked = False
        self._direct: DirectPath | None = None
        """None while the path is `stream`."""
        self._why_stream = ""
        self._loader = LoaderTrace()

    def close(self) -> None:
        """Give back the GPU memory of its connections. Not a collective: the other ranks may be gone."""
        self._peers.close()
        if self._stream_apart is not None:
            self._stream_apart.close()

    def prepare(self) -> dict[str, str]:
        """Call before an engine first sleeps: from then on it saves only what a sync does not overwrite.

        Returns its lines of the start-up block.
        """
        started = time.perf_counter()
        with self._open() as (sync, _):
            with self._group.raise_on_all_ranks():
                sync.link.ask(say.Check(), say.Checked)  # an engine that cannot be reloaded refuses its first command
            self._trace(sync)
        return self._summary(time.perf_counter() - started)

    def replace_engine(self, engine: Engine | None) -> None:
        """Not a collective. All ranks must then `prepare` again, since a schedule has engines pass bytes on."""
        self._connector.engine = engine
        self._post_processing_checked = False

    def sync(self, weights: Weights, slept: bool = False, only_copies: bool = False) -> SyncReport:
        """`weights` is this step's export, which `direct` leaves unread.

        The engine's weights must be awake. `slept` says that they have been woken since the last sync.
        `only_copies` says that other streams have no work but copies to the host, for which we need not wait.
        """
        report = self._request(weights, slept, only_copies)
        # A repeated proof follows the ordinary sync, so that a job which proves every sync can still time one.
        if not report.proved and self._direct is not None and self._direct.proof_is_due_again(self._options):
            started = time.perf_counter()
            report = self._request(weights, slept=False, only_copies=only_copies, proves=True)
            report = replace(report, proof_s=time.perf_counter() - started)
        return report

    def stream(self, weights: Weights, slept: bool = False) -> SyncReport:
        """Like `sync`, for weights that need not be the trainer's own."""
        return self._request(weights, slept, only_copies=False, are_foreign=True)

    def sync_adapter(self, name: str, tensors: Weights, config: Mapping[str, Any]) -> None:
        """For a LoRA adapter, after the base weights. Only trainer ranks need give its tensors and its config."""
        with self._open(flush_cache=True) as (sync, _):
            sync.send_adapter(tensors)
        self._connector.serve_adapter(name, self._setup.from_trainer(config))

    def _request(
        self, weights: Weights, slept: bool, only_copies: bool, proves: bool = False, are_foreign: bool = False
    ) -> SyncReport:
        """One update request of the engine's: check both models, write, and check the engine's own last step."""
        may_copy = self._direct is not None and not are_foreign
        with self._open(flush_cache=True, only_copies=only_copies, may_copy=may_copy) as (sync, ipc_export):
            if self._direct is None:
                started = None
                changed = sync.changed_model(lambda: True, slept)  # `stream` assumes nothing of the trainer
            else:
                started = self._direct.start_early(sync, ipc_export)
                changed = sync.changed_model(self._direct.trainer_is_unchanged, slept)
            if changed:
                self._trace_again(sync, changed)

            if self._direct is None:
                report = write_by_stream(sync, weights)
            elif are_foreign:
                _, report = load_by_stream(sync, weights)  # the schedule depends on the loader's trace, so that stays
            elif proves or not self._direct.is_proved:
                report = self._prove(sync, weights)
            else:
                report = self._direct.replay(sync, started)
            watching = self._watch_post_processing(sync, report)
        if watching:
            self._confirm_post_processing()
        return replace(report, nan_weights=sync.proof.nan_weights)

    @contextmanager
    def _open(
        self, flush_cache: bool = False, only_copies: bool = False, may_copy: bool = False
    ) -> Iterator[tuple[Sync, IpcExport | None]]:
        """With `may_copy`, it also gives the trainer's memory from which the engine may start to copy at once."""

        def meanwhile() -> IpcExport | None:
            if only_copies:
                synchronize(self._device)
            else:
                synchronize_all_streams(self._device)  # an optimizer's writes may still be queued
            if may_copy and self._direct is not None:
                return self._direct.schedule.last_ipc_export()
            return None

        with self._readable(), self._connector.open(flush_cache, meanwhile) as (link, ipc_export):
            sync = Sync(self._setup, link, self._loader)
            try:
                yield sync, ipc_export
            finally:
                self._loader = sync.loader

    def _prove(self, sync: Sync, weights: Weights, may_trace_again: bool = True) -> SyncReport:
        if self._direct is None:  # the second trace has ruled it out
            return replace(write_by_stream(sync, weights), proved=True)
        try:
            return self._direct.prove(sync, weights)
        except ProofFailed as failure:
            changed = failure.changed_model
            if not (changed and may_trace_again):
                self._fall_back(NotDirect(str(failure)))
                return SyncReport("stream", failure.received_bytes, proved=True)
        # Outside the handler, whose traceback would keep the old schedule's memory alive.
        assert isinstance(self._trainer, Trainer)
        self._trace_again(sync, changed)
        return self._prove(sync, self._trainer.export(), may_trace_again=False)

    def _watch_post_processing(self, sync: Sync, report: SyncReport) -> bool:
        """A proof ends before the engine's own last step, so that step is checked with each proof, and at first."""
        if not self._post_processes or (self._post_processing_checked and not report.proved):
            return False
        sync.link.post(say.WatchPostProcessing())
        return True

    def _confirm_post_processing(self) -> None:
        with self._open() as (sync, _):
            sync.link.post(say.ConfirmPostProcessing())
        self._post_processing_checked = True

    def _trace_again(self, sync: Sync, changed: str) -> None:
        if self._group.rank == 0:
            logger.info("sglang_fast: the %s's tensors or modules have changed, so we trace again", changed)
        if self._direct is not None:
            self._trace(sync)
        elif sync.loader.manifest:
            sync.trace_loader(sync.loader.manifest)

    def _trace(self, sync: Sync) -> None:
        """Trace both models, and choose the path."""
        self._direct = None
        try:
            trainer, export = self._export.trace()
        except NotDirect as reason:
            if sync.loader.manifest:
                sync.trace_loader(sync.loader.manifest)  # the engine may have changed too
            self._fall_back(reason)
            return
        manifest = self._setup.from_trainer(export.manifest)
        sync.check_complete(manifest)
        wanted = sync.trace_loader(manifest, export.unexported)
        if self._options.path == "stream":
            return
        try:
            with self._group.raise_on_all_ranks():
                obstacle = export.obstacle or sync.loader.obstacle
                if obstacle:
                    raise NotDirect(obstacle)
                tiles = None
                if self._quantizer is not None:
                    dtype = dtype_name(self._quantizer.dtype)
                    tiles = find_tiles(export.held, manifest, sync.loader.quantized, dtype)
            schedule = CopySchedule(
                self._group,
                self._peers,
                self._topology,
                export,
                wanted,
                trainer.store.offloads,
                self._options.bucket_bytes,
                self._device,
                tiles,
            )
            self._direct = DirectPath(schedule, trainer)
        except NotDirect as reason:
            self._fall_back(reason)

    def _fall_back(self, reason: NotDirect) -> None:
        self._direct = None
        self._why_stream = str(reason)
        self._peers.close()
        if self._options.path == "direct":
            raise SyncError(f"direct cannot be used ({reason}). Set {PREFIX}.path=auto to allow stream.") from reason
        if self._group.rank == 0 and self._options.path == "auto":
            logger.warning("sglang_fast: falling back from direct to stream (%s)", reason)

    def _summary(self, seconds: float) -> dict[str, str]:
        if self._direct is not None:
            first = self._topology.rollout_ranks[0]
            mib = self._direct.schedule.received_bytes[first] / 2**20
            path = f"direct, {mib:,.1f} MiB into {self._group.world.name_of(first)}; the first sync proves it"
        elif self._options.path == "stream":
            path = "stream, as configured"
        else:
            path = f"stream ({self._why_stream})"
        summary = {"path": path, "tracing": f"{seconds:.1f} s"}
        if self._peers.speeds:
            summary["exchange speed"] = describe_speeds(self._peers.speeds)
        if self._options.sleep_drops and self._loader.manifest:
            summary["in sleep"] = f"{self._loader.kept_bytes / 2**20:,.1f} MiB go to the host, which no sync overwrites"
        elif self._options.sleep_drops:
            summary["in sleep"] = "all weights go to the host, until the first sync shows which it overwrites"
        return summary
