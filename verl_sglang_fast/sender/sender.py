"""One trainer rank: learn once, prove it, then replay; or stream, and say why."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import msgspec
import torch

from verl_sglang_fast.errors import NotDirect, SyncError, name_some
from verl_sglang_fast.layout.contents import Piece
from verl_sglang_fast.layout.learn import Spec, Weights, trace_export
from verl_sglang_fast.log import logger
from verl_sglang_fast.options import PREFIX, Options
from verl_sglang_fast.sender.conversation import Conversations, Engine
from verl_sglang_fast.sender.coverage import coverage_warning
from verl_sglang_fast.sender.direct import DirectPlan
from verl_sglang_fast.sender.proof import Digests, Proof
from verl_sglang_fast.sender.stream import send_stream
from verl_sglang_fast.sender.trainer import Trainer
from verl_sglang_fast.transport import messages as say
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.team import Team

_STREAMS_PROVED = 2
"""A loader that remembers what it has loaded goes wrong at its second call."""


@dataclass(frozen=True)
class SyncReport:
    path: str
    nbytes: int
    """Received by all engine ranks together."""
    proved: bool
    """This sync also ran the proof, and so took longer."""


class Sender:
    """Every trainer rank makes one and calls its methods in the same order."""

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
        self._options = options
        self._sleep_drops = options.sleep in ("auto", "drop")
        self._device = device
        self._team = team or Team(options.timeout_s)
        self._conversations = Conversations(self._team, engine, engine_size, options.timeout_s, device)
        self._plan: DirectPlan | None = None
        self._replays = self._streams = 0
        """Syncs of each kind since the engine's last dry run."""
        self._targets: list[str] = []
        self._taught: list[Spec] = []
        self._learnt = say.Learnt({}, None, [], [], 0)
        self._coverage: str | None = None

    def prepare(self) -> None:
        """Call once, before the engine first sleeps: from then on it saves only what a sync does not overwrite."""
        started = time.perf_counter()
        with self._readable(), self._conversations.open(flush_cache=False) as link:
            with self._team.together():
                link.ask(say.Check(), say.Checked)  # an engine that cannot be reloaded refuses its first command
            self._learn(link)
        if self._team.rank == 0:
            logger.info(self._summary(time.perf_counter() - started))

    def sync(self, weights: Weights, slept: bool = False) -> SyncReport:
        """`weights` is this step's export, which `direct` leaves unread.

        The engine's weights must be awake. `slept` says that they have been woken since the last sync.
        """
        with self._syncing(slept, head_start=True) as link:
            if self._plan is None:
                nbytes, proved = self._sync_by_stream(link, weights)
            elif proved := self._proof_is_due(self._replays, first=1):
                nbytes = self._prove(link, weights)
            else:
                self._plan.replay(link)
                nbytes = self._plan.received_bytes
            nbytes = self._team.total(nbytes)
        self._replays += 1
        return SyncReport("stream" if self._plan is None else "direct", nbytes, proved)

    def stream(self, weights: Weights, slept: bool = False) -> SyncReport:
        """Like `sync`, for weights that need not be the trainer's own."""
        with self._syncing(slept, head_start=False) as link:
            nbytes, proved = self._sync_by_stream(link, weights)
            nbytes = self._team.total(nbytes)
        return SyncReport("stream", nbytes, proved)

    @contextmanager
    def _syncing(self, slept: bool, head_start: bool) -> Iterator[Link]:
        """A conversation in which what has been learnt holds for the models as they are now."""
        plan = self._plan if head_start else None
        with self._readable(), self._conversations.open(True, plan.get_set if plan else None) as link:
            if plan is not None:
                plan.head_start(link)
            if changed := self._what_has_changed(link, slept):
                self._learn_again(link, changed)
            yield link

    def _what_has_changed(self, link: Link, slept: bool = False) -> str | None:
        """On any rank. Only `direct` assumes anything of the trainer."""
        with self._team.together():
            link.post(say.Check(slept))
            trainer_changed = self._plan is not None and not self._plan.refresh()
            engine_changed = not link.last_reply(say.Checked).unchanged
        return (None, "trainer", "engine")[self._team.most(2 if engine_changed else int(trainer_changed))]

    def _learn_again(self, link: Link, changed: str) -> None:
        if self._team.rank == 0:
            logger.info("sglang_fast: the %s's tensors or modules have changed, so we trace again", changed)
        if self._plan is not None:
            self._learn(link)
        elif self._taught:
            self._teach(link, self._taught)

    def _learn(self, link: Link) -> None:
        self._plan = None
        try:
            with self._team.together(), self._team.hurrying_others() as progress:
                if isinstance(trainer := self._trainer, NotDirect):
                    raise trainer
                trace = trace_export(trainer.models, trainer.export, progress.of)
        except NotDirect as reason:
            if self._taught:
                self._teach(link, self._taught)  # the engine may have changed too
            self._fall_back(reason)
            return
        self._check_complete(trace.manifest)
        wanted = self._teach(link, trace.manifest)
        if self._options.path == "stream":
            return
        try:
            with self._team.together():
                if obstacle := trace.obstacle or self._learnt.obstacle:
                    raise NotDirect(obstacle)
            offloads, bucket_bytes = trainer.offloads, self._options.bucket_bytes
            self._plan = DirectPlan(self._team, trace, wanted, offloads, bucket_bytes, self._device)
        except NotDirect as reason:
            self._fall_back(reason)

    def _teach(self, link: Link, manifest: list[Spec]) -> dict[str, list[Piece]]:
        with self._team.together():
            learnt = link.ask(say.Learn(manifest), say.Learnt)
        coverage = coverage_warning(self._team.gather(learnt.unwritten))
        if coverage not in (None, self._coverage) and self._team.rank == 0:
            logger.warning(coverage)
        self._taught, self._learnt = manifest, msgspec.structs.replace(learnt, wanted={})
        self._targets, self._coverage = sorted(learnt.wanted), coverage
        self._replays = self._streams = 0
        return learnt.wanted

    def _proof_is_due(self, syncs: int, first: int) -> bool:
        every = self._options.verify_every
        return syncs < first or (every > 0 and syncs % every == 0)

    def _prove(self, link: Link, weights: Weights, may_learn: bool = True) -> int:
        """The engine ends on the trainer's weights, by one path or the other. Returns the bytes of that path."""
        plan, trainer, proof = self._plan, self._trainer, Proof(self._team, link)
        assert plan is not None and isinstance(trainer, Trainer)
        nbytes, loaded = self._stream_over_poison(link, weights)
        if changed := self._what_has_changed(link):
            if not may_learn:
                self._fall_back(NotDirect(f"each sync changes the {changed}'s tensors or modules"))
                return nbytes
            self._learn_again(link, changed)  # a first real load or export may set something up
            if self._plan is None:
                return self._sync_by_stream(link, trainer.export())[0]
            return self._prove(link, trainer.export(), may_learn=False)
        try:
            # Each step changes every weight, so no step can pass on what the one before it left.
            plan.replay_noise(link)
            replayed = proof.digests()
            self._stream_noise(link, plan.noise.exported(trainer.export()))
            proof.check_same(replayed, proof.digests())
            if changed := self._what_has_changed(link):
                raise NotDirect(f"a second sync changes the {changed}'s tensors or modules")
            plan.replay(link)
            proof.check_same(proof.digests(), loaded)
        except NotDirect as reason:
            doubt = "; the syncs since the last proof may have been wrong too" if self._replays else ""
            nbytes, again = self._stream_over_poison(link, trainer.export())
            proof.check_no_noise_is_left(loaded, again, self._learnt.droppable)
            self._fall_back(NotDirect(f"{reason}{doubt}"))
            return nbytes
        proof.announce(loaded, self._targets)
        return plan.received_bytes

    def _stream_noise(self, link: Link, noise: Weights) -> None:
        try:
            self._stream(link, noise)
        except SyncError as error:
            raise SyncError(
                f"a sync of the proof's test values failed ({error}). If the model refuses such values, "
                f"set {PREFIX}.path=stream."
            ) from error

    def _stream_over_poison(self, link: Link, weights: Weights) -> tuple[int, Digests]:
        link.post(say.Poison(self._sleep_drops))
        _, nbytes = self._stream(link, weights)
        return nbytes, Proof(self._team, link).check_no_poison_is_left(with_digests=True)

    def _sync_by_stream(self, link: Link, weights: Weights) -> tuple[int, bool]:
        """Returns the bytes, and whether it was proved that the load writes all that sleep drops."""
        due = self._sleep_drops and bool(self._taught) and self._proof_is_due(self._streams, _STREAMS_PROVED)
        proof, proving = Proof(self._team, link), bool(self._team.most(due))  # replicas may sleep in different ways
        if proving and self._sleep_drops:
            link.post(say.Poison(sleep_drops=True))
        manifest, nbytes = self._stream(link, weights)
        self._streams += 1
        if proving:
            proof.check_no_poison_is_left(with_digests=False)
        if self._plan is None and self._team.most(manifest != self._taught):
            loaded = proof.digests()
            self._teach(link, manifest)  # so that the next sleep knows what it may drop
            proof.check_dry_run_was_harmless(loaded)
        return nbytes, proving

    def _stream(self, link: Link, weights: Weights) -> tuple[list[Spec], int]:
        with self._team.together(), self._team.hurrying_others() as progress:
            manifest, nbytes = send_stream(link, progress.of(weights), self._options.bucket_bytes, self._device)
            link.check()
        self._check_complete(manifest)
        return manifest, nbytes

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
        if not self._sleep_drops:
            return "\n".join(lines)
        if self._taught:
            sleep = f"saves {self._learnt.kept_bytes / 2**20:,.1f} MiB to the host and drops what the sync overwrites"
        else:
            sleep = "saves all weights to the host until the first sync shows which it overwrites"
        return "\n".join([*lines, f"  sleep: {sleep}"])
