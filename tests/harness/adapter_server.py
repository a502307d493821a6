"""A real SGLang server that takes LoRA adapters."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import requests
import torch
from safetensors.torch import load_file, save_file

from harness.second_opinion import logprob_error
from verl_sglang_fast.cli.bench import adapter_speed
from verl_sglang_fast.cli.bench.server import HOST
from verl_sglang_fast.options import Options


class AdapterServer(adapter_speed.AdapterServer):
    def __init__(self, device, folder, scratch, arguments):
        os.environ["TMPDIR"] = str(scratch)
        self.model, self.device = shutil.copytree(folder, scratch / "model"), torch.device(device)
        super().__init__(self.model, self.device, load_format="auto", max_running_requests=1, **arguments)
        self.connect(Options(bucket_mb=1 / 64, timeout_s=30))  # some tensors fill several buckets

    def give(self, how, seed, only="_proj"):
        tensors = adapter_speed.random_adapter(self.model, seed, self.device)
        getattr(self, how)({name: tensor for name, tensor in tensors.items() if any(map(name.count, only.split()))})

    def error_against_transformers(self, merges):
        """Of the log-probabilities of a few responses, after `give` with seed 0."""
        weights = load_file(self.model / "model.safetensors")
        adapter = adapter_speed.random_adapter(self.model, 0, self.device)
        for name in weights if merges else ():
            a, b = (adapter.get(f"base_model.model.{name.removesuffix('weight')}lora_{x}.weight") for x in "AB")
            if a is not None:
                scale = self._config["lora_alpha"] / self._config["r"]
                weights[name] = weights[name] + scale * (b.float() @ a.float()).cpu()
        folder = shutil.copytree(self.model, self.model.with_name(f"merges-{merges}"))
        save_file(weights, folder / "model.safetensors")
        return logprob_error(folder, [self._answer(list(range(first, first + 30))) for first in (10, 50, 90)])

    def _answer(self, prompt):
        sampling = {"max_new_tokens": 20, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "lora_path": adapter_speed.NAME}
        said = self.post("generate", **body, return_logprob=True).json()["meta_info"]["output_token_logprobs"]
        logprobs, tokens, _ = map(list, zip(*said, strict=True))
        self.post("flush_cache?timeout=30")
        return {"prompt": prompt, "tokens": tokens, "logprobs": logprobs}

    def give_only(self, name):
        self.send({f"{name}.lora_{half}.weight": torch.ones(32, 32, device=self.device) for half in "AB"})

    def count_requests(self):
        loads = requests.get(f"http://{HOST}:{self.server.port}/v1/loads").json()["loads"]
        return sum(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads)

    def abort_in_the_queue(self):
        """One request runs, and the other waits. Gives the tokens that each has generated."""
        sampling = {"max_new_tokens": 400, "ignore_eos": True}
        body = {"input_ids": [1, 2, 3], "sampling_params": sampling, "lora_path": adapter_speed.NAME}
        with ThreadPoolExecutor(2) as pool:
            answers = [pool.submit(self.post, "generate", **body) for _ in range(2)]
            while self.count_requests() < 2:
                assert not any(answer.done() for answer in answers)
            self.post("pause_generation", mode="abort")
        self.post("continue_generation")
        self.post("flush_cache?timeout=30")
        return [answer.result().json()["meta_info"]["completion_tokens"] for answer in answers]
