"""Show that a plan gives the same bits as the engine's own loader, before it is trusted."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable

from verl_sglang_fast.errors import NotDirect, SyncError, name_some
from verl_sglang_fast.transport.checksum import differing
from verl_sglang_fast.transport.link import Link
from verl_sglang_fast.transport.messages import Checksum, Checksums, Poison
from verl_sglang_fast.transport.team import Team

_NAN, _ZERO = 0xFF, 0x00


def prove(team: Team, link: Link, direct: Callable[[], object], stream: Callable[[], object]) -> dict[str, bytes]:
    """Returns the engine's checksums, or raises `NotDirect` on all ranks if the two ways differ on any.

    Either way the engine ends on `stream`'s weights.
    """

    def outcome(poison: int, sync: Callable[[], object]) -> dict[str, bytes]:
        with team.together():
            link.post(Poison(poison))
            sync()
            return link.ask(Checksum(), Checksums).digests

    replayed, loaded = outcome(_NAN, direct), outcome(_NAN, stream)
    try:
        with team.together():
            if wrong := differing(replayed, loaded):
                raise NotDirect(f"the proof found a difference in {name_some(wrong)}")
    except NotDirect:
        # If the dry run was wrong about what the loader writes, the poison is still there.
        again = outcome(_ZERO, stream)
        with team.together():
            if lost := differing(loaded, again):
                raise SyncError(
                    f"the engine's loader does not write all of {name_some(lost)}, although its dry run does. "
                    "Set actor_rollout_ref.rollout.name=sglang for this model."
                ) from None
        raise
    return loaded


def fingerprint(team: Team, digests: Iterable[bytes]) -> str:
    """A collective. Two runs of one engine layout agree on it exactly if their engines hold the same weights."""
    each = team.gather(hashlib.blake2b(b"".join(digests)).digest())
    return hashlib.blake2b(b"".join(each), digest_size=8).hexdigest()
