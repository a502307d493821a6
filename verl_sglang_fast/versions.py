"""Which releases of the stack this package works with."""

from __future__ import annotations

from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.log import logger
from verl_sglang_fast.packages import Package, find_package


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


def imported_version(name: str) -> str | None:
    """Of the copy that this process imports, be it installed or a checkout. `name` is the distribution's."""
    package = find_package(name)
    return package.version if package else None


def check_versions(also_needed: tuple[str, ...] = (), stack: Stack = VERL_09) -> None:
    """Raise unless verl and SGLang are those of `stack`, and warn about other untested releases."""
    verl, sglang = find_package("verl"), find_package("sglang")
    verls_stack = _stack_of(verl.version) if verl else None
    if verls_stack is None:  # then the right SGLang is not known, so only a missing one is worth a word
        raise ConfigError(_refusal({"verl": verl} if sglang else {"verl": verl, "sglang": None}))
    if verls_stack is not stack:
        raise ConfigError(f"this needs verl {stack.verl}, and Python imports {verl}.")
    if sglang is None or (sglang.version and not _is_one_of(sglang.version, stack.sglang)):
        raise ConfigError(_refusal({"sglang": sglang}))
    if absent := [name for name in also_needed if not find_package(name)]:
        raise ConfigError(f"this needs {' and '.join(absent)}. scripts/setup.sh installs the whole stack.")
    for name, tested in {"sglang": stack.sglang, **stack.tested}.items():
        found = find_package(name)
        if found and not _is_one_of(found.version, tested):
            logger.warning("sglang_fast is tested with %s %s, and Python imports %s", name, " and ".join(tested), found)


def imported_stack() -> Stack:
    """The one whose verl this process imports, or else the newest."""
    return _stack_of(imported_version("verl")) or VERL_09


def verl_refusal(version: str) -> str | None:
    """Why the imported verl, which calls itself `version`, cannot be used, if it cannot."""
    if _stack_of(version):
        return None
    verl = find_package("verl")
    return _refusal({"verl": verl._replace(version=version) if verl else None})


def _refusal(wrong: dict[str, Package | None]) -> str:
    supported = ", and with ".join(f"verl {stack.verl} and sglang {' or '.join(stack.sglang)}" for stack in _STACKS)
    found = (f"imports {package}" if package else f"finds no {name}" for name, package in wrong.items())
    return (
        f"verl-sglang-fast works with {supported}, but Python {' and '.join(found)}. Use the supported releases, or "
        "set actor_rollout_ref.rollout.name=sglang and leave verl_sglang_fast out of external_lib."
    )


def _stack_of(verl: str | None) -> Stack | None:
    # verl's main branch called itself 0.5.0.dev for months after that release, while it replaced what we subclass.
    if _is_one_of(verl, (VERL_05.verl,)) and not Version(verl or "").is_devrelease:
        return VERL_05
    return VERL_09 if _is_one_of(verl, (VERL_09.verl,)) else None


def _is_one_of(found: str | None, releases: tuple[str, ...]) -> bool:
    """SGLang's post-releases change code, so one that is named must be matched."""
    try:
        have = Version(found or "")
    except InvalidVersion:
        return False
    for want in map(Version, releases):
        if have.release[: len(want.release)] == want.release and want.post in (None, have.post):
            return True
    return False
