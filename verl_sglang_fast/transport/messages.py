"""What a trainer rank and its engine rank say to each other.

The engine connects and sends `Hello`. From then on the trainer sends commands and the engine answers
each one, in order, with `Done` unless another reply is named. `Failure` ends the exchange of messages.
"""

from __future__ import annotations

from msgspec import Struct

from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.provenance import Fill, Piece
from verl_sglang_fast.schedule.planner import PostOp


class Endpoint(Struct, frozen=True):
    """Where one trainer rank listens."""

    address: str
    token: str
    host: str
    device: str


class Ticket(Struct):
    """What the request to SGLang hands one engine rank."""

    rank: int
    endpoints: list[Endpoint]
    timeout_s: float


COMMIT = "commit"
"""In place of a ticket. The engine then writes its staged delta, and connects to no one."""


class _Message(Struct, tag=True, array_like=True):
    pass


class Hello(_Message):
    token: str
    device: str


class Done(_Message):
    pass


class Failure(_Message):
    reason: str


class FindQuantized(_Message):
    """The reply is `FoundQuantized`."""

    manifest: list[Spec]
    """Of the export, before it is quantized."""


class FoundQuantized(_Message):
    in_fp8: list[bool]
    """For each tensor, whether this rank holds some of it in FP8."""


class TraceLoader(_Message):
    """Dry-run the loader on these tensors. The reply is `LoaderTraced`."""

    manifest: list[Spec]


class Uncovered(Struct, frozen=True):
    """Weights, or parts of them, that no sync writes."""

    from_files: list[str] = []
    valueless: list[str] = []
    not_in_files: list[str] = []
    """The exported tensors that the files lack, if we have looked."""


class LoaderTraced(_Message):
    wanted: dict[str, list[Piece]]
    obstacle: str | None
    """Why `direct` cannot serve this engine."""
    uncovered: Uncovered
    droppable: list[str]
    """The tensors that sleep need not save, and that `Poison` fills."""
    kept_bytes: int
    """What sleep copies to the host."""


class Check(_Message):
    """The reply is `Checked`."""

    slept: bool = False
    """The weights have slept since the last sync. The engine fails unless it saved and restored its own share."""


class Checked(_Message):
    unchanged: bool
    """The engine's model is as it was at the last `TraceLoader`."""


class Install(_Message):
    """The copy tables that later commands run."""

    in_place: bytes
    rounds: list[bytes]
    fills: bytes
    constants: list[Fill]
    local_copies: bytes
    post_ops: list[PostOp] = []
    quantizing: bytes = b""
    """Rows that go with `in_place`, and make FP8 codes."""
    scales: bytes = b""
    """Copies of the scales that those rows find."""
    packs: list[bytes] = []
    """For each round of forwarding, the copies from the engine's tensors into a slot."""
    merging: bytes = b""
    """Rows that go with `in_place`, and merge LoRA."""
    factors: bytes = b""
    """Copies that gather the factors for those rows. Without them, the rows wait for `MergeInPlace`."""


class InstallDeltas(_Message):
    """What a commit runs, and the staging that it reads. The reply is `DeltasInstalled`."""

    handle: bytes
    nbytes: int
    strips: int
    rows: bytes
    multipliers: bytes
    post_ops: list[PostOp]


class DeltasInstalled(_Message):
    obstacle: str | None = None
    """Why this engine cannot take deltas."""


class BesideRequests(_Message):
    """Requests will go on after this sync, so the engine must die if it fails after its first write."""


class CopyInPlace(_Message):
    """Start the `in_place` table on the trainer's own memory. These blocks stay mapped, and all others do not."""

    blocks: list[tuple[bytes, int]]
    """(handle, size)"""
    block_of_source: bytes
    offset_of_source: bytes


class MergeInPlace(_Message):
    """Run the `merging` rows on the memory of the last `CopyInPlace`. `Done` frees this block, of the factors."""

    handle: bytes
    nbytes: int


class Unmap(_Message):
    """Unmap the blocks of `CopyInPlace`, so that the trainer may free them."""


class OpenRing(_Message):
    handle: bytes
    slots: int
    slot_bytes: int


class Scatter(_Message):
    """Run one round's table on a ring slot. `Done` frees the slot."""

    slot: int
    round: int


class Pack(_Message):
    """Run one of `packs`. `Done` means that the slot is full. The fills and the post-ops run before the first."""

    slot: int
    round: int


class Complete(_Message):
    """Start the fills and post-ops if no `Pack` has, the local copies, and what the engine computes from its weights.

    All copies must have run afresh since the last `Complete`.
    """


class AdapterFollows(_Message):
    """This request's stream is a LoRA adapter. The engine keeps it on the host, and leaves its weights alone."""


class StartStream(_Message):
    """Enter `load_weights`. `Bucket` and `Chunk` messages follow, and then `EndStream`."""


class Run(Struct, array_like=True):
    """Consecutive tensors that are alike, as experts are. Places are in elements, from the start of the slot."""

    shape: tuple[int, ...]
    dtype: str
    offset: int
    pitch: int
    count: int


class Bucket(_Message):
    """Whole tensors, one for each name. `Done` frees the slot."""

    slot: int
    nbytes: int = 0
    names: list[str] = []
    runs: list[Run] = []


class Chunk(_Message):
    """The next bytes of a tensor that is larger than a slot. `Done` frees the slot."""

    slot: int
    nbytes: int
    spec: Spec


class EndStream(_Message):
    """`Done` means that `load_weights` has returned and its work has run."""


class CloseRing(_Message):
    """Unmap the ring, so that the trainer may free it."""


class Poison(_Message):
    """Fill the droppable tensors with a NaN that nothing else makes."""

    sleep_drops: bool
    """Then also fill those that the last sleep dropped, which differ after a `TraceLoader`."""


class Inspect(_Message):
    """The reply is `Inspected`."""

    with_digests: bool


class Inspected(_Message):
    poisoned: list[str]
    """Tensors in which some poison is left."""
    with_nan: list[str]
    """Tensors that a load writes and that hold a NaN."""
    nan_weights: list[str]
    """Those of them whose NaN is not only in a storage's padding."""
    digests: dict[str, bytes]
    """Of every tensor that the model holds."""


class WatchPostProcessing(_Message):
    """Compare all that the model holds before and after the step that the engine runs when this request has ended."""


class ConfirmPostProcessing(_Message):
    """In the next request. The engine fails unless that step ran and changed nothing."""


class Finish(_Message):
    """Return to SGLang. The reply is `Finishing`."""


class Finishing(_Message):
    fence: bytes
    """Behind the last copies, which may still be running."""


Message = (
    Hello
    | Done
    | Failure
    | FindQuantized
    | FoundQuantized
    | TraceLoader
    | LoaderTraced
    | Check
    | Checked
    | Install
    | InstallDeltas
    | DeltasInstalled
    | BesideRequests
    | CopyInPlace
    | MergeInPlace
    | Unmap
    | OpenRing
    | Scatter
    | Pack
    | Complete
    | AdapterFollows
    | StartStream
    | Bucket
    | Chunk
    | EndStream
    | CloseRing
    | Poison
    | Inspect
    | Inspected
    | WatchPostProcessing
    | ConfirmPostProcessing
    | Finish
    | Finishing
)
