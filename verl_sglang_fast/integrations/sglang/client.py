"""Requests to an SGLang server, each sent exactly once.

verl's client sends a request again after 60 s, and a second resume kills the scheduler.
"""

from __future__ import annotations

import base64
import json
import pickle
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache, partial
from http.client import HTTPConnection, HTTPException
from types import SimpleNamespace
from typing import Any

from verl_sglang_fast.errors import SyncError
from verl_sglang_fast.options import DEFAULT_TIMEOUT_S

LOADER = "verl_sglang_fast.integrations.sglang.scheduler.load"
LOADER_WITH_DRAFT = f"{LOADER}_with_draft"


def with_our_server_args(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's SGLang arguments, with our loader and our defaults."""
    args = dict(given)
    theirs = args.get("custom_weight_loader") or []
    if isinstance(theirs, str):
        theirs = [theirs]
    args["custom_weight_loader"] = [*theirs, LOADER, LOADER_WITH_DRAFT]
    if args.get("disable_shared_experts_fusion") is None:
        args["disable_shared_experts_fusion"] = not args.get("enforce_shared_experts_fusion")
    return args


class Request:
    """It is sent at once and answered later, so that the caller can serve the engine meanwhile with no thread."""

    def __init__(self, host: str, port: int, endpoint: str, body: Mapping[str, Any], timeout_s: float) -> None:
        self._what = f"/{endpoint} on SGLang at {host}:{port}"
        self._connection = HTTPConnection(host, port, timeout=timeout_s)
        try:
            self._connection.request("POST", f"/{endpoint}", json.dumps(body).encode(), _JSON)
        except OSError as error:
            self.close()
            raise SyncError(f"could not send {self._what}: {error}") from error

    def fileno(self) -> int:
        return self._connection.sock.fileno()

    def finish(self) -> None:
        with closing(self):
            try:
                response = self._connection.getresponse()
                text = response.read().decode(errors="replace")
            except (OSError, HTTPException) as error:
                raise SyncError(f"no answer to {self._what}: {error!r}") from error
        if response.status != 200:
            raise SyncError(f"{self._what} failed with status {response.status}: {text}")

    def close(self) -> None:
        self._connection.close()


class SGLangClient:
    def __init__(self, host: str, port: int, timeout_s: float = DEFAULT_TIMEOUT_S, with_draft: bool = False) -> None:
        """Unless `with_draft`, a draft model sees no weights: one of another shape could take the target's."""
        self._request = partial(Request, host, port, timeout_s=timeout_s)
        self._with_draft = with_draft

    def enter_receivers(self, tickets: list[str], flush_cache: bool) -> Request:
        return self.call_loader(LOADER_WITH_DRAFT if self._with_draft else LOADER, tickets, flush_cache)

    def call_loader(self, loader: str, texts: list[str], flush_cache: bool) -> Request:
        """Call a `custom_weight_loader` in each scheduler rank, with one text for each."""
        body = {
            "serialized_named_tensors": list(map(as_named_tensors, texts)),
            "load_format": loader,
            "flush_cache": flush_cache,
            "disable_draft_model": loader != LOADER_WITH_DRAFT,
        }
        return self._request("update_weights_from_tensor", body)

    def load_adapter(self, name: str, config: Mapping[str, Any], tensors: bytes) -> None:
        """Every rank unpickles the same `tensors`, so they must hold no handle to shared memory."""
        body = {"lora_name": name, "config_dict": config, "serialized_tensors": base64.b64encode(tensors).decode()}
        self._request("load_lora_adapter_from_tensors", body).finish()

    def unload_adapter(self, name: str) -> None:
        self._request("unload_lora_adapter", {"lora_name": name}).finish()

    def resume(self, tags: list[str]) -> None:
        self._request("resume_memory_occupation", {"tags": tags}).finish()

    def release(self, tags: list[str]) -> None:
        self._request("release_memory_occupation", {"tags": tags}).finish()


_JSON = {"Content-Type": "application/json"}


@lru_cache(maxsize=64)
def as_named_tensors(text: str) -> str:
    """SGLang expects (name, tensor) pairs and calls `.to(device)` on each tensor, so the text travels as a name.

    A real tensor will not do: Megatron changes how host tensors are pickled, to a form that SGLang refuses.
    """
    return base64.b64encode(pickle.dumps([(text, SimpleNamespace(to=str))])).decode()
