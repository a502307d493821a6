"""A trainer rank whose GPU has no engine takes the same steps as all others, with an engine that holds nothing.

It still sends its share of the weights to the other ranks.
"""

from __future__ import annotations

from collections import deque

from verl_sglang_fast.transport import messages as say


class NoEngine:
    """In place of a `Channel`."""

    def __init__(self) -> None:
        self._replies: deque[say.Message] = deque()

    def send(self, message: say.Message) -> None:
        self._replies.append(_reply_to(message))

    def receive(self) -> say.Message:
        return self._replies.popleft()

    def close(self) -> None:
        pass


def _reply_to(command: say.Message) -> say.Message:
    match command:
        case say.FindQuantized(manifest):
            return say.FoundQuantized([False] * len(manifest))
        case say.TraceLoader():
            return say.LoaderTraced(wanted={}, obstacle=None, uncovered=say.Uncovered(), droppable=[], kept_bytes=0)
        case say.Check():
            return say.Checked(unchanged=True)
        case say.Inspect():
            return say.Inspected(poisoned=[], with_nan=[], nan_weights=[], digests={})
        case say.Finish():
            return say.Finishing(fence=b"")
    return say.Done()
