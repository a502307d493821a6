"""Versions are those of what Python imports, whatever is installed."""

import json
import subprocess
import sys
from importlib import metadata

import pytest
from harness import checkouts
from packaging.version import Version

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl.stack import V09, check_stack
from verl_sglang_fast.packages import find_package
from verl_sglang_fast.versions import TESTED_09, imported_version, sglang_refusal, untested, verl_refusal

STACK = ("verl", "sglang", "torch", "megatron-core", "megatron-bridge", "ray", "omegaconf")
VERLS_LOCK = dict(zip(STACK, ("0.9.1", "0.5.12", "2.11.0+cu130", "0.18.0", "0.5.2", "2.55.1", "2.3.1"), strict=True))


def test_the_pinned_stack_is_read_without_importing_it_and_starts_with_no_warning():
    code = (
        "import json, sys; from verl_sglang_fast.versions import *; "
        "from verl_sglang_fast.glue.verl.stack import *; assert check_stack(V09) == []; "
        f"print(json.dumps([[imported_version(name) for name in {STACK}], list(sys.modules)]))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    found, modules = json.loads(done.stdout)
    assert [Version(version).public for version in found] == [Version(metadata.version(n)).public for n in STACK]
    assert not done.stderr and not {name.replace("-", ".") for name in STACK[:-1]} & set(modules)  # we use OmegaConf


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"torch": "2.11.0+cpu", "sglang": "0.5.12.post1+g1a2b3c", "ray": "2.61.0"},
        {"verl": "0.9.0"},
        {"sglang": "0.5.19"},
    ],
)
def test_verls_lock_and_the_other_pairs_are_tested(tmp_path, monkeypatch, changes):
    checkouts.put_first(monkeypatch, tmp_path, VERLS_LOCK | changes)
    assert {name: imported_version(name) for name in STACK} == VERLS_LOCK | changes
    assert untested(TESTED_09, find_package("verl"), find_package("sglang")) == []


@pytest.mark.parametrize(("name", "version"), [("verl", "0.8.0"), ("sglang", "0.5.9")])
def test_too_old_a_release_over_the_installed_one_is_refused_with_its_path(tmp_path, monkeypatch, name, version):
    checkouts.put_first(monkeypatch, tmp_path, {name: version})
    with pytest.raises(ConfigError) as refusal:
        check_stack(V09)
    assert f"sglang 0.5.12 or later, but Python imports {name} {version} at {tmp_path / name}." in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        *(("verl", version) for version in ("0.9.10", "0.9.1.dev", "0.10.0.dev", "nightly")),
        *(("sglang", version) for version in ("0.5.14", "0.0.0.dev1+g1a2b3c", None)),
        *(("megatron-core", "0.16.1"), ("ray", "2.50.0")),
    ],
)
def test_any_other_release_is_only_untested(tmp_path, monkeypatch, name, version):
    checkouts.put_first(monkeypatch, tmp_path, {name: version})
    verl, sglang = find_package("verl"), find_package("sglang")
    assert verl_refusal(verl.version) is None and sglang_refusal(sglang, with_verl_05=False) is None
    (phrase,) = untested(TESTED_09, verl, sglang)
    assert f"{name} {version or 'of unknown version'} at {tmp_path}" in phrase


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    with pytest.raises(ConfigError, match="but Python finds no sglang"):
        check_stack(V09)


def test_metadata_counts_only_for_its_own_copy(tmp_path, monkeypatch):
    site, source = tmp_path / "site", tmp_path / "source"
    (record := site / "toy-1.2.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: toy\nVersion: 1.2\n")
    (site / "toy").mkdir()
    monkeypatch.syspath_prepend(site)
    assert find_package("toy") is None  # a mere folder

    checkouts.put_first(monkeypatch, source / "python", {"toy": None})
    assert find_package("toy") == ("toy", None, source / "python/toy")
    (record / "direct_url.json").write_text(json.dumps({"url": source.as_uri(), "dir_info": {"editable": True}}))
    assert imported_version("toy") == "1.2"

    (record / "direct_url.json").unlink()
    (site / "toy/__init__.py").touch()
    monkeypatch.syspath_prepend(site)
    assert find_package("toy") == ("toy", "1.2", site / "toy")
