"""Requests to an SGLang server, each sent exactly once.

verl's client sends a request again after 60 s, and a second resume kills the scheduler.
See https://github.com/verl-project/verl/pull/3090 and https://github.com/sgl-project/sglang/pull/24123
"""

from __future__ import annotations

import base64
import json
import os
import pickle
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, lru_cache
from http.client import HTTPConnection, HTTPException
from types import SimpleNamespace

from verl_sglang_fast.errors import EngineLost, SyncError
from verl_sglang_fast.glue.sglang import seams
from verl_sglang_fast.glue.sglang.arguments import LOADER, LOADER_WITH_DRAFT, fields_of
from verl_sglang_fast.glue.sglang.lora import RECEIVED
from verl_sglang_fast.options import DEFAULT_TIMEOUT_S
from verl_sglang_fast.processes import ProcessId
from verl_sglang_fast.transport.waiting import check_is_running

_ADMIN_KEY = "SGLANG_ADMIN_API_KEY"
"""SGLang 1.0.1 refuses updates without a key. Its server and its own clients read it from this variable."""


class Request:
    """It is sent at once and answered later, so that the caller can serve the engine meanwhile with no thread."""

    def __init__(self, host: str, port: int, endpoint: str, body: Mapping[str, object], timeout_s: float) -> None:
        self._what = f"/{endpoint} on SGLang at {host}:{port}"
        self._connection = HTTPConnection(host, port, timeout=timeout_s)
        headers = {"Content-Type": "application/json"}
        if os.environ.get(_ADMIN_KEY):
            headers["Authorization"] = f"Bearer {os.environ[_ADMIN_KEY]}"
        try:
            self._connection.request("POST", f"/{endpoint}", json.dumps(body).encode(), headers)
        except OSError as error:
            self.close()
            raise EngineLost(f"could not send {self._what}: {error}") from error

    def fileno(self) -> int:
        return self._connection.sock.fileno()

    def finish(self) -> None:
        with closing(self):
            try:
                response = self._connection.getresponse()
                text = response.read().decode(errors="replace")
            except (OSError, HTTPException) as error:
                raise EngineLost(f"no answer to {self._what}: {error!r}") from error
        if response.status != 200:
            raise SyncError(f"{self._what} failed with status {response.status}: {text}")

    def close(self) -> None:
        self._connection.close()


class _SessionRequest:
    """An update inside a session, which ends once the update has been answered."""

    def __init__(self, update: Request, end_session: Callable[[], None]) -> None:
        self.fileno = update.fileno
        self.close = update.close
        self._update = update
        self._end_session = end_session

    def finish(self) -> None:
        self._update.finish()
        self._end_session()


class SGLangClient:
    def __init__(
        self,
        host: str,
        port: int,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        with_draft: bool = False,
        process: ProcessId | None = None,
    ) -> None:
        """Unless `with_draft`, a draft model sees no weights: one of another shape could take the target's."""
        self._address = (host, port)
        self.process = process
        self._timeout_s = timeout_s
        self._with_draft = with_draft
        # From 0.5.21 an update needs a session: https://github.com/sgl-project/sglang/pull/28001
        self.post_processes = seams.UPDATE_SESSIONS.exists
        self._in_session = self._has_adapter = False

    def enter_receivers(self, tickets: list[str], flush_cache: bool) -> Request | _SessionRequest:
        loader = LOADER_WITH_DRAFT if self._with_draft else LOADER
        return self.call_loader(loader, tickets, flush_cache, self._with_draft)

    def call_loader(
        self, loader: str, texts: list[str], flush_cache: bool, with_draft: bool = False
    ) -> Request | _SessionRequest:
        """Call a `custom_weight_loader` in each scheduler rank, with one text for each."""
        body: dict[str, object] = {
            "serialized_named_tensors": list(map(as_named_tensors, texts)),
            "load_format": loader,
            "flush_cache": flush_cache,
        }
        selector = "all" if with_draft else "target"
        if "selector" in _fields("update_weights_from_tensor"):
            body["selector"] = selector
        else:
            body["disable_draft_model"] = not with_draft
        if not self.post_processes:
            return self._send("update_weights_from_tensor", **body)
        if self._in_session:  # the last update failed
            self._end_session()
        self._send("begin_weight_update", selector=selector).finish()
        self._in_session = True
        return _SessionRequest(self._send("update_weights_from_tensor", **body), self._end_session)

    def serve_adapter(self, name: str, config: Mapping[str, object], ranks: int) -> None:
        if self._has_adapter:
            self._send("unload_lora_adapter", lora_name=name).finish()
            self._has_adapter = False
        endpoint = "load_lora_adapter_from_tensors"
        tensors: dict[str, object] = {"serialized_tensors": RECEIVED}
        if "serialized_tensors" not in _fields(endpoint):  # https://github.com/sgl-project/sglang/pull/32580
            tensors = {"serialized_named_tensors": [RECEIVED] * ranks}
        try:
            self._send(endpoint, lora_name=name, config_dict=config, **tensors).finish()
        except EngineLost:
            raise
        except SyncError as error:
            raise SyncError(
                f"SGLang cannot serve this LoRA adapter ({error}). Leave those layers out of the adapter, or set "
                "actor_rollout_ref.model.lora.merge=True."
            ) from error
        self._has_adapter = True

    def resume(self, tags: list[str]) -> None:
        self._send("resume_memory_occupation", tags=tags).finish()

    def release(self, tags: list[str]) -> None:
        if seams.HTTP_FLUSH_WHEN_IDLE.exists:  # a scheduler that still has a batch would die of the next request
            self._request(f"flush_cache?timeout={self._timeout_s:f}", {}).finish()
        self._send("release_memory_occupation", tags=tags).finish()

    def _end_session(self) -> None:
        self._in_session = False
        self._send("end_weight_update").finish()

    def _send(self, endpoint: str, **body: object) -> Request:
        unknown = sorted(body.keys() - _fields(endpoint))
        if unknown:
            raise SyncError(
                f"this SGLang would ignore {', '.join(unknown)} in a request to /{endpoint}. "
                "Use a tested release (docs/compatibility.md)."
            )
        return self._request(endpoint, body)

    def _request(self, endpoint: str, body: Mapping[str, object]) -> Request:
        check_is_running(self.process)  # another engine may have its port by now
        return Request(*self._address, endpoint, body, self._timeout_s)


@cache
def _fields(endpoint: str) -> frozenset[str]:
    """Of SGLang's own class for that request."""
    return fields_of(seams.REQUEST_CLASSES[endpoint].get())


@lru_cache(maxsize=64)
def as_named_tensors(text: str) -> str:
    """SGLang expects (name, tensor) pairs and calls `.to(device)` on each tensor, so the text travels as a name.

    A real tensor will not do: Megatron changes how host tensors are pickled, to a form that SGLang refuses.
    See https://github.com/NVIDIA/Megatron-LM/pull/4319
    """
    return base64.b64encode(pickle.dumps([(text, SimpleNamespace(to=str))])).decode()
