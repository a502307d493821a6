"""Time the change of a LoRA adapter. It is run as a module, in a folder that holds `model/config.json`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import requests
import torch
import torch.distributed as dist
from sglang.srt.managers.io_struct import LoadLoRAAdapterFromTensorsReqInput
from sglang.srt.utils import MultiprocessingSerializer
from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from verl_sglang_fast.cli.bench.adapter_results import AdapterResults
from verl_sglang_fast.cli.bench.arena import timed
from verl_sglang_fast.cli.bench.meter import card_name
from verl_sglang_fast.cli.bench.random_weights import LORA_RANK, random_weight
from verl_sglang_fast.cli.bench.server import HOST, Server
from verl_sglang_fast.cli.log_follower import report_progress
from verl_sglang_fast.errors import NotDirect
from verl_sglang_fast.glue.sglang.arguments import fields_of
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.options import DEFAULT_TIMEOUT_S, Options
from verl_sglang_fast.sender.sender import Sender

NAME = "adapter"
_IN_THE_POOL = re.compile(r"\.[AB]_buffer|_lora_[ab]_weights")
_RUNS = 4
"""The first is not timed."""


class AdapterServer:
    """A server on dummy weights, and both ways to give it an adapter."""

    def __init__(self, model: Path, device: torch.device, **arguments: Any) -> None:
        lora = {
            "enable_lora": True,
            "max_lora_rank": LORA_RANK,
            "max_loras_per_batch": 1,
            "lora_target_modules": ["all"],
        }
        backend = "triton" if device.type == "cuda" else "torch_native"
        self.server = Server(model, device.type, False, lora_backend=backend, **(lora | arguments))
        self._config = {
            "peft_type": "LORA",
            "r": LORA_RANK,
            "lora_alpha": 16 * LORA_RANK,
            "target_modules": "all-linear",
        }
        self._device = device

    def connect(self, options: Options) -> None:
        self.server.wait_until_up()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        trainer = NotDirect("LoRA is served as an adapter")
        self._sender = Sender(trainer, self.server.client, 1, replace(options, path="stream"), self._device)
        self._sender.prepare()

    def send(self, tensors: dict[str, Tensor]) -> None:
        self._sender.sync_adapter(NAME, tensors.items(), self._config)

    def send_by_handles(self, tensors: dict[str, Tensor]) -> None:
        """In place of an adapter that is there, and with the flush that verl asks for."""
        monkey_patch_torch_reductions()
        handles = MultiprocessingSerializer.serialize(tensors, output_str=True)
        has_one_field = "serialized_tensors" in fields_of(LoadLoRAAdapterFromTensorsReqInput)
        body = {"serialized_tensors": handles} if has_one_field else {"serialized_named_tensors": [handles]}
        self.post("unload_lora_adapter", lora_name=NAME)
        self.post("load_lora_adapter_from_tensors", lora_name=NAME, config_dict=self._config, **body)
        self.post("flush_cache")

    def logprobs(self) -> list[list[float]]:
        sampling = {"temperature": 0, "max_new_tokens": 2, "ignore_eos": True}
        tokens = list(range(10, 40))
        answer = self.post("generate", input_ids=tokens, sampling_params=sampling, return_logprob=True, lora_path=NAME)
        self.post(f"flush_cache?timeout={DEFAULT_TIMEOUT_S}")  # it waits until the engine is idle
        return [pair[:2] for pair in answer.json()["meta_info"]["output_token_logprobs"]]

    def pool(self) -> dict[str, bytes]:
        """Digests of the adapter on the GPU, where a request takes it. Its kernels for experts add up in any order."""
        self.logprobs()
        digests = self.server.probe("checksum").digests
        return {name: digest for name, digest in digests.items() if _IN_THE_POOL.search(name)}

    def post(self, endpoint: str, **body: Any) -> requests.Response:
        answer = requests.post(f"http://{HOST}:{self.server.port}/{endpoint}", json=body, timeout=DEFAULT_TIMEOUT_S)
        answer.raise_for_status()
        return answer


def random_adapter(model: Path, seed: int, device: torch.device) -> dict[str, Tensor]:
    specs = []
    for name, outputs, inputs in _linear_layers(model):
        specs.append(Spec(f"base_model.model.{name}.lora_A.weight", (LORA_RANK, inputs), "bfloat16"))
        specs.append(Spec(f"base_model.model.{name}.lora_B.weight", (outputs, LORA_RANK), "bfloat16"))
    return {spec.name: random_weight(spec, seed, False, device) for spec in specs}


def _linear_layers(folder: Path) -> Iterator[tuple[str, int, int]]:
    """Each with its outputs and inputs. SGLang has no adapters for the first layers of MLA without a query LoRA."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    left_out = {"lm_head", "gate", "shared_expert_gate"}
    if getattr(config, "kv_lora_rank", None) and not config.q_lora_rank:
        left_out |= {"q_proj", "kv_a_proj_with_mqa"}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.rpartition(".")[2] not in left_out:
            yield name, module.out_features, module.in_features
        elif name.endswith(".experts"):
            count, hidden, inner = module.down_proj.shape
            for expert in range(count):
                yield from ((f"{name}.{expert}.{kind}", inner, hidden) for kind in ("gate_proj", "up_proj"))
                yield f"{name}.{expert}.down_proj", hidden, inner


def main(model_name: str, device: torch.device) -> AdapterResults:
    report_progress("Starting SGLang")
    model = Path("model").resolve()
    engine = AdapterServer(model, device, disable_shared_experts_fusion=True)
    try:
        tensors = random_adapter(model, 0, device)
        engine.connect(Options())
        other = random_adapter(model, 1, device)
        engine.send(other)
        before = engine.pool()
        report_progress("Timing both ways")
        ours_s = median([timed(lambda: engine.send(tensors), device) for _ in range(_RUNS)][1:])
        ours = engine.pool()
        engine.send(other)
        back = engine.pool()
        by_handles_s = median([timed(lambda: engine.send_by_handles(tensors), device) for _ in range(_RUNS)][1:])
        exact = back == before != ours == engine.pool()
    finally:
        engine.server.stop()
    where = card_name(device)
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    return AdapterResults(where, model_name, LORA_RANK, len(tensors), nbytes, by_handles_s, ours_s, exact)


if __name__ == "__main__":
    Path("results.json").write_bytes(msgspec.json.encode(main(sys.argv[1], torch.device(sys.argv[2]))))
