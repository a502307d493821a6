"""Keep Ray and torch.distributed off the network."""

from __future__ import annotations

import os
from typing import Any

from verl_sglang_fast.import_hooks import after_import
from verl_sglang_fast.portable.environment import RUN_ID


@after_import("ray._common.usage.usage_lib", "ray._private.usage.usage_lib")
def _no_cloud_probe(module: Any) -> None:
    """Ray asks cloud metadata addresses where it runs, even with usage statistics and the dashboard off."""
    module.get_cloud_from_metadata_requests = lambda: "unknown"


@after_import("torch.distributed.rendezvous")
def _meet_in_a_file(module: Any) -> None:
    """A TCP store listens on every interface, whatever host it is given, and its clients query DNS."""

    def file_store(*, port: int, **_: object) -> object:
        import tempfile

        return module.FileStore(os.path.join(tempfile.gettempdir(), f"store-{os.environ[RUN_ID]}-{port}"))

    module.TCPStore = file_store
