"""The options under `actor_rollout_ref.rollout.custom.sglang_fast`."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError

PREFIX = f"actor_rollout_ref.rollout.custom.{ROLLOUT_NAME}"
DEFAULT_BUCKET_MB = 512
"""For "auto", where no budget has sized it."""
DEFAULT_STAGING_MB = 256
"""Likewise."""
DEFAULT_TIMEOUT_S = 900.0
_CHOICES = {
    "path": ("auto", "direct", "stream"),
    "sleep": ("auto", "keep", "drop", "backup"),
    "offload": ("flags", "auto", "stock"),
    "in_flight": ("restart", "continue"),
}
_SMALLEST_BUCKET_MB = 1 / 64
_LARGEST_BUCKET_MB = 8192


@dataclass(frozen=True)
class Options:
    path: str = "auto"
    bucket_mb: float | str = "auto"
    sleep: str = "auto"
    verify_every: int = 0
    timeout_s: float = DEFAULT_TIMEOUT_S
    offload: str = "flags"
    max_logprob_gap: float = 0.5
    in_flight: str = "restart"
    staging_mb: float | str = "auto"
    max_restarts: int = 3

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise ConfigError(f"{PREFIX}.{name} is {value!r}. Use one of: {', '.join(choices)}.")
        size: Any = DEFAULT_BUCKET_MB if self.bucket_mb == "auto" else self.bucket_mb
        if type(size) not in (int, float) or not _SMALLEST_BUCKET_MB <= size <= _LARGEST_BUCKET_MB:
            raise ConfigError(
                f"{PREFIX}.bucket_mb is {size!r}. Use a number of MiB from {_SMALLEST_BUCKET_MB} to "
                f"{_LARGEST_BUCKET_MB}, such as 512, or auto."
            )
        staging: Any = DEFAULT_STAGING_MB if self.staging_mb == "auto" else self.staging_mb
        if type(staging) not in (int, float) or not 0 <= staging < math.inf:
            raise ConfigError(
                f"{PREFIX}.staging_mb is {staging!r}. Use a number of MiB, 0 to send whole weights, or auto."
            )
        if type(self.verify_every) is not int or self.verify_every < 0:
            raise ConfigError(
                f"{PREFIX}.verify_every is {self.verify_every!r}. Use a number of syncs, or 0 to prove only the first."
            )
        if type(self.max_restarts) is not int or self.max_restarts < 0:
            raise ConfigError(
                f"{PREFIX}.max_restarts is {self.max_restarts!r}. Use a number of restarts for each replica within an "
                "hour, or 0 to end the job at the first fault."
            )
        if type(self.timeout_s) not in (int, float) or not 1 <= self.timeout_s <= 86400:
            raise ConfigError(f"{PREFIX}.timeout_s is {self.timeout_s!r}. Use a number of seconds from 1 to 86400.")
        if type(self.max_logprob_gap) not in (int, float) or not self.max_logprob_gap > 0:
            raise ConfigError(f"{PREFIX}.max_logprob_gap is {self.max_logprob_gap!r}. Use a number above 0.")

    @property
    def bucket_bytes(self) -> int:
        return int((DEFAULT_BUCKET_MB if self.bucket_mb == "auto" else self.bucket_mb) * 1024) * 1024

    @property
    def staging_bytes(self) -> int:
        return int((DEFAULT_STAGING_MB if self.staging_mb == "auto" else self.staging_mb) * 1024) * 1024

    @property
    def sleep_drops(self) -> bool:
        """Whether sleep may throw the engine's weights away."""
        return self.sleep in ("auto", "drop")

    @classmethod
    def from_custom(cls, custom: Mapping[str, object] | None) -> Options:
        """Read our part of verl's free-form `rollout.custom`."""
        if custom and not isinstance(custom, Mapping):
            section = PREFIX.rpartition(".")[0]
            raise ConfigError(
                f"{section} is {custom!r}, but it holds settings. Write, for example, +{PREFIX}.path=stream"
            )
        given = (custom or {}).get(ROLLOUT_NAME)
        if given is None:
            _refuse_stray_options(custom or {})
            return cls()
        if not isinstance(given, Mapping):
            raise ConfigError(f"{PREFIX} is {given!r}, but it holds options. Write, for example, +{PREFIX}.path=stream")
        known = [field.name for field in fields(cls)]
        for key in given:
            if key not in known:
                nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)[0]
                raise ConfigError(
                    f"{PREFIX}.{key} is not an option. Did you mean {nearest}? The options are: {', '.join(known)}."
                )
        return cls(**{key: value for key, value in given.items() if value is not None})


def _refuse_stray_options(custom: Mapping[str, Any]) -> None:
    """Where we have no section. The user's own code may keep any other key in `custom`."""
    section = PREFIX.rpartition(".")[0]
    for key, value in custom.items():
        if difflib.get_close_matches(re.sub("[-_]", "", str(key).lower()), ["sglangfast"], cutoff=0.85):
            raise ConfigError(f"nothing reads {section}.{key}. Did you mean {PREFIX}?")
        try:
            Options(**{key: value})
        except (TypeError, ConfigError):
            continue
        raise ConfigError(
            f"{section}.{key} is our option without its section. Write +{PREFIX}.{key}. If that key is your own, "
            f"add +{PREFIX}.path=auto."
        )
