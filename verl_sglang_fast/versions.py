"""Which releases of the stack this package works with."""

from __future__ import annotations

from importlib import metadata
from typing import NamedTuple

from packaging.version import Version

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.log import logger


class Stack(NamedTuple):
    verl: str
    sglang: tuple[str, ...]
    """We subclass and patch this and verl, so another release of either is refused."""
    tested: dict[str, tuple[str, ...]]
    """These are only traced or called, and the first sync proves the result, so another release is a warning."""


VERL_05 = Stack("0.5.0", ("0.4.6.post5", "0.4.8.post1"), {"torch": ("2.6", "2.7"), "megatron-core": ("0.12",)})
VERL_09 = Stack(
    "0.9.1",
    ("0.5.12",),
    {
        "torch": ("2.11",),
        "megatron-core": ("0.18",),
        "megatron-bridge": ("0.5",),
        "ray": ("2.55", "2.61"),
        "omegaconf": ("2.3",),
    },
)
_STACKS = VERL_05, VERL_09


def check_versions(also_needed: tuple[str, ...] = (), stack: Stack = VERL_09) -> None:
    """Raise unless verl and SGLang are those of `stack`, and warn about other untested releases."""
    verl, sglang = _installed("verl"), _installed("sglang")
    if (installed := _stack_of(verl)) and installed is not stack:
        raise ConfigError(f"this needs verl {stack.verl}, and verl {verl} is installed.")
    if not installed:  # then the right SGLang is not known, so only a missing one is worth a word
        raise ConfigError(_refusal({"verl": verl} if sglang else {"verl": verl, "sglang": None}))
    if not any(_matches(sglang, wanted) for wanted in stack.sglang):
        raise ConfigError(_refusal({"sglang": sglang}))
    if absent := [name for name in also_needed if not _installed(name)]:
        raise ConfigError(f"this needs {' and '.join(absent)}. scripts/setup.sh installs the whole stack.")
    for name, tested in stack.tested.items():
        found = _installed(name)
        if found and not any(_matches(found, wanted) for wanted in tested):
            logger.warning("sglang_fast is tested with %s %s, and %s is installed", name, " and ".join(tested), found)


def installed_stack() -> Stack:
    """The one whose verl is installed, or else the newest."""
    return _stack_of(_installed("verl")) or VERL_09


def verl_refusal(version: str) -> str | None:
    """Why this verl cannot be used, if it cannot."""
    return None if _stack_of(version) else _refusal({"verl": version})


def _refusal(wrong: dict[str, str | None]) -> str:
    supported = ", and with ".join(f"verl {stack.verl} and sglang {' or '.join(stack.sglang)}" for stack in _STACKS)
    found = (
        f"{name} {version} is installed" if version else f"{name} is not installed" for name, version in wrong.items()
    )
    return (
        f"verl-sglang-fast works with {supported}, but {' and '.join(found)}. Install the supported releases, or set "
        "actor_rollout_ref.rollout.name=sglang and leave verl_sglang_fast out of external_lib."
    )


def _stack_of(verl: str | None) -> Stack | None:
    # verl's main branch called itself 0.5.0.dev for months after that release, while it replaced what we subclass.
    if _matches(verl, VERL_05.verl) and not Version(verl or "").is_devrelease:
        return VERL_05
    return VERL_09 if _matches(verl, VERL_09.verl) else None


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _matches(found: str | None, wanted: str) -> bool:
    """SGLang's post-releases change code, so one that is named must be matched."""
    if found is None:
        return False
    have, want = Version(found), Version(wanted)
    return have.release[: len(want.release)] == want.release and want.post in (None, have.post)
