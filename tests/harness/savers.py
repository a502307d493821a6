"""Both releases of the memory saver that users have."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

PINNED, NEWER = SAVERS = "0.0.9.post1", "0.0.10"
_OVERLAY = Path(__file__).parents[2] / ".saver-overlay"


@contextmanager
def using_saver(version):
    """Processes that are started within the block import that release."""
    folders = [os.environ.get("PYTHONPATH")]
    if version == NEWER:
        assert _OVERLAY.is_dir(), f"{_OVERLAY} is missing; scripts/test.sh sets it up"
        folders.insert(0, str(_OVERLAY))
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, folders))):
        yield
