"""What a check reports."""

from __future__ import annotations

from typing import Literal, NamedTuple

CHECK_TIMEOUT_S = 300

Status = Literal["ok", "warning", "failed"]


class Finding(NamedTuple):
    check: str
    status: Status
    detail: str
    remedy: str = ""


def last_line(text: str, otherwise: str) -> str:
    return text.strip().rpartition("\n")[2] or otherwise
