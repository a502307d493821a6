"""Which releases of the stack have been tested, and which are refused outright.

A version decides only that. What the code does on a release is decided by the seams in `integrations`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from verl_sglang_fast.packages import Package, find_package

VERL_05 = "0.5.0"
SGLANG_04 = ("0.4.6.post5", "0.4.8.post1")
"""Our patches of these three replace code that other releases of their time wrote differently."""
OLDEST_VERL = "0.9.0"
OLDEST_SGLANG = "0.5.12"


class Tested(NamedTuple):
    pairs: tuple[tuple[str, str], ...]
    """Of verl and SGLang."""
    others: Mapping[str, tuple[str, ...]]


TESTED_05 = Tested(
    tuple((VERL_05, sglang) for sglang in SGLANG_04), {"torch": ("2.6", "2.7"), "megatron-core": ("0.12",)}
)
TESTED_09 = Tested(
    (("0.9.1", "0.5.12"), ("0.9.0", "0.5.12"), ("0.9.1", "0.5.19")),
    {
        "torch": ("2.11",),
        "megatron-core": ("0.18",),
        "megatron-bridge": ("0.5",),
        "ray": ("2.55", "2.61"),
        "omegaconf": ("2.3",),
    },
)


def imported_version(name: str) -> str | None:
    """Of the copy that this process imports, be it installed or a checkout. `name` is the distribution's."""
    package = find_package(name)
    return package.version if package else None


def verl_refusal(version: str | None) -> str | None:
    """Why the imported verl, which calls itself `version`, cannot be used, if it cannot. The recipes call this."""
    parsed = _parse(version)
    if parsed is None or parsed.release >= Version(OLDEST_VERL).release:
        return None
    # verl's main branch called itself 0.5.0.dev for months after that release, while it replaced what we subclass.
    if _is_release(version, VERL_05):
        return None
    verl = find_package("verl")
    return refusal({"verl": verl._replace(version=version) if verl else None})


def sglang_refusal(sglang: Package, with_verl_05: bool) -> str | None:
    parsed = _parse(sglang.version)
    if parsed is None:
        return None
    if with_verl_05:
        usable = any(_matches(sglang.version, release) for release in SGLANG_04)
    else:  # a build from a shallow clone may give itself any number, so only the seams can judge that
        usable = parsed.is_devrelease or parsed.release >= Version(OLDEST_SGLANG).release
    return None if usable else refusal({"sglang": sglang})


def refusal(wrong: Mapping[str, Package | None]) -> str:
    found = (f"imports {package}" if package else f"finds no {name}" for name, package in wrong.items())
    return (
        f"verl-sglang-fast works with verl {VERL_05} and sglang {' or '.join(SGLANG_04)}, and with verl "
        f"{OLDEST_VERL} or later and sglang {OLDEST_SGLANG} or later, but Python {' and '.join(found)}. Use those "
        "releases, or set actor_rollout_ref.rollout.name=sglang and leave verl_sglang_fast out of external_lib."
    )


def untested(tested: Tested, verl: Package, sglang: Package) -> list[str]:
    """A phrase for each imported package that we have not tested with."""
    found = []
    if not any(_is_release(verl.version, a) and _is_release(sglang.version, b) for a, b in tested.pairs):
        pairs = ", ".join(f"{a} with {b}" for a, b in tested.pairs)
        found.append(f"{verl} together with {sglang} (tested: {pairs})")
    for name, releases in tested.others.items():
        package = find_package(name)
        if package and not any(_matches(package.version, release) for release in releases):
            found.append(f"{package} (tested: {' and '.join(releases)})")
    return found


def _is_release(found: str | None, release: str) -> bool:
    parsed = _parse(found)
    return parsed is not None and not parsed.is_devrelease and _matches(found, release)


def _matches(found: str | None, release: str) -> bool:
    """SGLang's post-releases change code, so one that is named must be matched."""
    have = _parse(found)
    want = Version(release)
    return have is not None and have.release[: len(want.release)] == want.release and want.post in (None, have.post)


def _parse(version: str | None) -> Version | None:
    try:
        return Version(version or "")
    except InvalidVersion:
        return None
