"""The experts that SGLang chose for each token, in the form that verl's router replay (R3) reads.

SGLang 0.5.12 sends them in base64. With `skip_tokenizer_init` verl 0.9.1 expects a tensor, and without it imports a
decoder from a module that SGLang has moved. See https://github.com/sgl-project/sglang/pull/21634
"""

from __future__ import annotations

import base64
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer


def with_decoded_routes(server: SGLangHttpServer) -> _Overlay:
    """verl's server actor as its `generate` should see it. SGLang's HTTP clients go on getting base64."""
    config = server.model_config.hf_config
    config = getattr(config, "text_config", None) or config

    async def generate_request(*args: object) -> AsyncIterator[dict[str, Any]]:
        async for reply in server.tokenizer_manager.generate_request(*args):
            found = reply.get("meta_info", {})
            if found.get("routed_experts") is not None:  # a request that was aborted in the queue has none
                found["routed_experts"] = _decode(
                    found["routed_experts"], config.num_hidden_layers, config.num_experts_per_tok
                )
            yield reply

    return _Overlay(
        server,
        config=_Overlay(server.config, skip_tokenizer_init=True),  # selects the branch that takes a tensor
        tokenizer_manager=_Overlay(server.tokenizer_manager, generate_request=generate_request),
    )


def _decode(text: str, layers: int, experts_per_token: int) -> torch.Tensor:
    """Tokens x layers x experts. A dense layer has a row of zeros, which verl skips by its number."""
    if not text:
        return torch.empty(0, layers, experts_per_token, dtype=torch.int32)
    routes = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.int32)
    if experts_per_token > 1 and not routes.any():  # the trainer would send every token to expert 0, with no error
        raise RuntimeError(
            "SGLang recorded no routes. MoE back ends that route inside their kernel, such as triton_kernel and "
            "flashinfer_trtllm, record none. Set actor_rollout_ref.rollout.engine_kwargs.sglang.moe_runner_backend="
            "triton, or turn enable_rollout_routing_replay off."
        )
    return routes.view(-1, layers, experts_per_token)


class _Overlay:
    """An object with some attributes replaced. A copy would miss a `global_steps` that changes during a request."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> object:
        return getattr(self._base, name)
