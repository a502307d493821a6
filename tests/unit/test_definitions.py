"""Finding a name in a package's source without importing it."""

import sys
import textwrap

import pytest

from verl_sglang_fast.glue.definitions import Location, is_defined, required_imports

FILES = {
    "__init__.py": "raise ImportError('it needs a GPU')",
    "base.py": """
        class Base:
            field: int
            def __init__(self):
                self.made = other.foreign = 1
            async def method(self, first, *, second=None, **rest): ...
    """,
    "inner/__init__.py": "from .real import *\nfrom . import cycle",
    "inner/real.py": """
        import toy.base
        from toy.base import Base as Parent
        from toy.lazy import moved
        try:
            from toy.base import optional
            one, two = 1, 2
        except ImportError:
            fallback = None
        class Child(Parent): ...
        def function():
            local = 1
    """,
    "inner/cycle.py": "from toy.inner import *",
    "lazy.py": "_NAMES = {'late': 'toy.base'}\ndef __getattr__(name): ...",
    "broken.py": "def (",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "toy" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "toy" / name).write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert "toy" not in sys.modules


def defined(*texts):
    return [text for text in texts if is_defined(Location.parse(text))]


def test_names_are_followed_through_imports_and_base_classes(toy):
    there = [
        *("toy.inner.real", "toy:base", "toy.inner:two", "toy.inner:fallback", "toy.lazy:late"),
        *("toy.inner:Child.field", "toy.inner:Child.made", "toy.inner:Child.method(second)"),
    ]
    assert defined(*there) == there


def test_what_is_absent_is_not_found(toy):
    assert not defined(
        *("toy.gone", "no_such_package:x", "toy.inner:gone", "toy.inner:local", "toy.lazy:never", "toy.broken:x"),
        *("toy.inner:Child.foreign", "toy.inner:Child.method(rest)", "toy.inner:function.local"),
    )


def test_only_unguarded_imports_are_required(toy):
    required = list(required_imports("toy.inner.real", "toy"))
    assert required == [Location.parse(text) for text in ("toy.base", "toy.base:Base", "toy.lazy:moved")]
    assert [location.names for location in required if not is_defined(location)] == [("moved",)]
