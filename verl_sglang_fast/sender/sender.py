"""One trainer rank: learn once, prove it, then replay; or stream, and say why."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import msgspec
import torch

from verl_sglang_fast.errors import NotDirect, SyncError, describe, name_some
from verl_sglang_fast.layout.contents import Piece
from verl_sglang_fast.layout.learn import Spec, Weights, trace_export
from verl_sglang_fast.log import logger
from verl_sglang_fast.options import PREFIX, Options
from verl_sglang_fast.sender.direct import DirectPlan
from verl_sglang_fast.sender.proof import fingerprint, prove
from verl_sglang_fast.sender.stream import send_stream
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.transport import messages as say
from verl_sglang_fast.transport.channel import Listener
from verl_sglang_fast.transport.device import device_id, host_id, synchronize_all_streams
from verl_sglang_fast.transport.fence import wait_for_fence
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.team import Team


class Request(Protocol):
    """A request in flight. Its descriptor becomes readable when the engine has answered."""

    def fileno(self) -> int: ...

    def finish(self) -> None:
        """Wait for the answer, and raise if it is an error."""

    def close(self) -> None: ...


class Engine(Protocol):
    def enter_receivers(self, tickets: list[str], flush_cache: bool) -> Request:
        """Have each rank of the engine call `Receiver.serve` with its ticket, exactly once."""


@dataclass(frozen=True)
class SyncReport:
    path: str
    nbytes: int
    """Received by all engine ranks together."""
    proved: bool
    """This sync also ran the proof, and so took longer."""


class Sender:
    """Every trainer rank makes one and calls its methods in the same order.

    Each run of `engine_size` consecutive ranks shares its GPUs with one engine.
    """

    def __init__(
        self,
        trainer: Trainer | NotDirect,
        engine: Engine,
        engine_size: int,
        options: Options,
        device: torch.device,
        team: Team | None = None,
    ) -> None:
        """In place of a trainer that cannot be traced, pass the reason."""
        self._trainer = trainer
        self._readable = trainer.readable if isinstance(trainer, Trainer) else nullcontext
        self._engine = engine
        self._options = options
        self._device = device
        self._team = team or Team(options.timeout_s)
        self._listener = Listener()
        here = say.Endpoint(self._listener.address, self._listener.token, host_id(), device_id(device))
        peers = self._team.gather(here)[self._team.rank :][:engine_size]
        self._tickets: list[str] = []
        if self._team.rank % engine_size == 0:
            patience = 3 * options.timeout_s  # longer than the trainer's, which can say who is to blame
            self._tickets = [msgspec.json.encode(say.Ticket(n, peers, patience)).decode() for n in range(engine_size)]
        self._plan: DirectPlan | None = None
        self._replays = 0
        """Of this plan."""
        self._targets: list[str] = []
        self._taught: list[Spec] = []
        self._learnt = say.Learnt({}, None, [], 0)

    def prepare(self) -> None:
        """Call once, before the engine first sleeps: from then on it saves only what a sync does not overwrite."""
        started = time.perf_counter()
        with self._readable(), self._conversation(flush_cache=False) as link:
            with self._team.together():
                link.ask(say.CheckTargets(), say.Checked)  # an engine that cannot be reloaded refuses its first command
            self._learn(link)
        if self._team.rank == 0:
            logger.info(self._summary(time.perf_counter() - started))

    def sync(self, weights: Weights) -> SyncReport:
        """`weights` is this step's export, which `direct` leaves unread. The engine's weights must be awake."""
        with self._readable(), self._conversation(flush_cache=True) as link:
            if self._plan is not None and not self._still_holds(link, self._plan):
                if self._team.rank == 0:
                    logger.info("sglang_fast: a tensor has changed its dtype, layout or device, so we plan again")
                self._learn(link)
            proving = self._plan is not None and self._proof_is_due()
            if self._plan is None:
                nbytes = self._stream(link, weights)
            elif proving:
                nbytes = self._prove(link, self._plan, weights)
            else:
                self._plan.replay(link)
                nbytes = self._plan.received_bytes
            nbytes = self._team.total(nbytes)
        self._replays += 1
        return SyncReport("stream" if self._plan is None else "direct", nbytes, proving)

    def stream(self, weights: Weights) -> SyncReport:
        """Like `sync`, for weights that need not be the trainer's own."""
        with self._readable(), self._conversation(flush_cache=True) as link:
            nbytes = self._team.total(self._stream(link, weights))
        return SyncReport("stream", nbytes, False)

    @contextmanager
    def _conversation(self, flush_cache: bool) -> Iterator[Link]:
        """One request to the engine. If anything in it fails on any rank, it raises on all."""
        request, link = None, None
        with ExitStack() as stack:
            try:
                with self._team.together():
                    with self._team.together():
                        if self._tickets:
                            request = self._engine.enter_receivers(self._tickets, flush_cache)
                            stack.callback(request.close)
                        # While the request is on its way: an optimizer's writes may still be queued, on any stream.
                        synchronize_all_streams(self._device)
                        if self._plan is not None:
                            self._plan.get_set()
                        link = stack.enter_context(closing(self._accept(request)))
                    yield link
                    link.check()
                with self._team.together():
                    fence = link.ask(say.Finish(), say.Finishing).fence
                    if request is not None:
                        request.finish()
                    wait_for_fence(fence, self._device, self._options.timeout_s)
            except BaseException as error:
                if link is not None:
                    link.post(say.Failure(describe(error)))
                raise

    def _still_holds(self, link: Link, plan: DirectPlan) -> bool:
        """Whether the tensors at both ends, on all ranks, are as the plan assumes."""
        with self._team.together():
            plan.head_start(link)
            link.post(say.CheckTargets())
            try:
                sources_hold = plan.sources.refresh()
            except NotDirect:
                sources_hold = False  # planning again meets the same obstacle, on all ranks together
            holds = link.last_reply(say.Checked).unchanged and sources_hold
        return not self._team.most(not holds)

    def _accept(self, request: Request | None) -> Link:
        accepted = self._listener.accept(self._options.timeout_s, unless=request)
        if accepted is None:
            assert request is not None
            request.finish()
            raise SyncError("the engine answered without connecting to the trainer; its own log has the cause")
        channel, hello = accepted
        if hello.device != device_id(self._device):
            channel.close()
            raise SyncError(f"the trainer is on {device_id(self._device)} but its engine rank is on {hello.device}")
        return Link(channel)

    def _learn(self, link: Link) -> None:
        self._plan, self._replays = None, 0
        try:
            with self._team.together(), self._team.hurrying_others() as progress:
                if isinstance(trainer := self._trainer, NotDirect):
                    raise trainer
                trace = trace_export(trainer.models, lambda: progress.of(trainer.export()))
            self._check_complete(trace.manifest)
            wanted = self._teach(link, trace.manifest)
            if self._options.path == "stream":
                return
            with self._team.together():
                if self._learnt.obstacle:
                    raise NotDirect(self._learnt.obstacle)
            offloads, bucket_bytes = trainer.offloads, self._options.bucket_bytes
            self._plan = DirectPlan(self._team, trace, wanted, offloads, bucket_bytes, self._device)
            with self._team.together():
                self._plan.sources.refresh()
        except NotDirect as reason:
            self._fall_back(reason)

    def _teach(self, link: Link, manifest: list[Spec]) -> dict[str, list[Piece]]:
        with self._team.together():
            learnt = link.ask(say.Learn(manifest), say.Learnt)
        if learnt.unwritten and learnt.unwritten != self._learnt.unwritten and self._team.rank == 0:
            logger.warning(
                "sglang_fast: by a dry run, the trainer has nothing for %s, which keep the values that SGLang "
                "started with: random ones, under load_format=dummy",
                name_some(learnt.unwritten),
            )
        self._taught, self._learnt = manifest, msgspec.structs.replace(learnt, wanted={})
        self._targets = sorted(learnt.wanted)
        return learnt.wanted

    def _proof_is_due(self) -> bool:
        every = self._options.verify_every
        return self._replays % every == 0 if every else self._replays == 0

    def _prove(self, link: Link, plan: DirectPlan, weights: Weights) -> int:
        trainer, unread, streamed = self._trainer, [weights], []
        assert isinstance(trainer, Trainer)

        def replay() -> None:
            plan.get_set()  # the poison has overwritten any head start
            plan.replay(link)

        def stream() -> None:
            streamed.append(self._stream(link, unread.pop() if unread else trainer.export()))

        try:
            digests = prove(self._team, link, replay, stream)
        except NotDirect as reason:
            doubt = "; the syncs since the last proof may have been wrong too" if self._replays else ""
            self._fall_back(NotDirect(f"{reason}{doubt}"))
            return streamed[-1]
        weights_id = fingerprint(self._team, map(digests.__getitem__, self._targets))
        if self._team.rank == 0:
            said = "sglang_fast: direct gives the same bits as SGLang's own loader, on every rank (weights %s)"
            logger.info(said, weights_id)
        return plan.received_bytes

    def _stream(self, link: Link, weights: Weights) -> int:
        with self._team.together(), self._team.hurrying_others() as progress:
            manifest, nbytes = send_stream(link, progress.of(weights), self._options.bucket_bytes, self._device)
            link.check()
        self._check_complete(manifest)
        if self._plan is None and self._team.most(len(manifest) != len(self._taught)):
            self._teach(link, manifest)  # so that the next sleep knows what it may drop
        return nbytes

    def _check_complete(self, manifest: list[Spec]) -> None:
        """Sleep has dropped the old values, so a tensor that is left out would be garbage, not merely stale."""
        with self._team.together():
            names = {spec.name for spec in manifest}
            if missing := [spec.name for spec in self._taught if spec.name not in names]:
                raise SyncError(f"the trainer's export now lacks {name_some(missing)}")
            if not manifest:
                raise SyncError("the trainer exported no tensors")

    def _fall_back(self, reason: NotDirect) -> None:
        self._plan = None
        if self._options.path == "direct":
            raise SyncError(f"direct cannot be used ({reason}). Set {PREFIX}.path=auto to allow stream.") from reason
        if self._team.rank == 0 and self._options.path == "auto":
            logger.warning("sglang_fast: falling back from direct to stream (%s)", reason)

    def _summary(self, seconds: float) -> str:
        if self._plan is not None:
            path = f"direct, {self._plan.received_bytes / 2**20:,.1f} MiB into rank 0; the first sync proves it"
        else:
            path = "stream, as configured" if self._options.path == "stream" else "stream, for the reason above"
        lines = [f"sglang_fast is ready after {seconds:.1f} s", f"  path:  {path}"]
        if self._options.sleep in ("keep", "backup"):
            return "\n".join(lines)
        if self._taught:
            sleep = f"saves {self._learnt.kept_bytes / 2**20:,.1f} MiB to the host and drops what the sync overwrites"
        else:
            sleep = "saves all weights to the host until the first sync shows which it overwrites"
        return "\n".join([*lines, f"  sleep: {sleep}"])
