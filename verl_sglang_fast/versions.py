"""Which releases of the stack this package works with."""

from __future__ import annotations

from importlib import metadata

from packaging.version import Version

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.log import logger

# We subclass and patch these two, so another release is refused.
_REQUIRED = {"verl": "0.9.1", "sglang": "0.5.12"}
# These are only traced or called, and the first sync proves the result, so another release is a warning.
_TESTED = {"torch": "2.11", "megatron-core": "0.18", "megatron-bridge": "0.5", "ray": "2.61", "omegaconf": "2.3"}


def check_versions(also_needed: tuple[str, ...] = ()) -> None:
    """Raise for an unsupported verl or SGLang, and warn about other untested releases."""
    wrong = [
        f"{name} {found} is installed" if found else f"{name} is not installed"
        for name, wanted in _REQUIRED.items()
        if not _matches(found := _installed(name), wanted)
    ]
    if wrong:
        supported = " and ".join(f"{name} {wanted}" for name, wanted in _REQUIRED.items())
        raise ConfigError(
            f"verl-sglang-fast works with {supported}, but {' and '.join(wrong)}. "
            "Install the supported releases, or set actor_rollout_ref.rollout.name=sglang."
        )
    if absent := [name for name in also_needed if not _installed(name)]:
        raise ConfigError(f"this needs {' and '.join(absent)}. scripts/setup.sh installs the whole stack.")
    for name, wanted in _TESTED.items():
        found = _installed(name)
        if found and not _matches(found, wanted):
            logger.warning("sglang_fast is tested with %s %s, and %s is installed", name, wanted, found)


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _matches(found: str | None, wanted: str) -> bool:
    prefix = Version(wanted).release
    return found is not None and Version(found).release[: len(prefix)] == prefix
