"""The portable stack imports this package in every process, and a user's job does not."""

import sys


def unregister():
    """Call it before verl is imported. From then on only a real import of the package registers it."""
    assert "verl" not in sys.modules
    sys.modules["verl_sglang_fast.import_hooks"]._after["verl"].clear()
    del sys.modules["verl_sglang_fast"]
