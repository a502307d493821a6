"""A published model in SGLang, right or with a fault, beside the same model in transformers as its trainer."""

import torch
from sglang import bench_one_batch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.computing_ranks import Runner
from verl_sglang_fast.portable.cpu_matmul import multiply_in_float32

QUESTIONS = (
    "A train covers 180 km in 2.5 hours. How fast is it? Think step by step.",
    "Write a Python function that reverses a list.",
    "Tell me a story about a lighthouse.",
    "Why is the sky blue?",
)
SAMPLES, TOKENS = 4, 40


def in_fp8(tensor, rows):
    """Rounded as in blocks of `rows` x 128, each with its own scale."""
    flat = tensor.reshape(-1, tensor.shape[-1]).float()
    padded = torch.nn.functional.pad(flat, (0, -flat.shape[1] % 128, 0, -len(flat) % rows))
    blocks = padded.view(len(padded) // rows, rows, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / 448
    rounded = ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).view_as(padded)
    return rounded[: len(flat), : flat.shape[1]].reshape(tensor.shape).to(tensor.dtype)


class FaultyEngine(Runner):
    def __init__(self, folder):
        multiply_in_float32()
        super().__init__("cpu", folder, {"max_total_tokens": 4096, "max_running_requests": 16})
        self.trainer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        self.loaded = {name: parameter.data.clone() for name, parameter in self.model.named_parameters()}
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS * SAMPLES]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        self.prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    @torch.no_grad()
    def gap(self, fault):
        """The mean distance of the two log-probabilities of a token that the engine has sampled."""
        torch.manual_seed(0)
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(self._changed(fault, name, self.loaded[name]))
        layers = [layer for layer in self.model.model.layers.modules() if self._is_quantized(fault, layer)]
        hooks = [each.register_forward_pre_hook(lambda _, given: (in_fp8(given[0], 1), *given[1:])) for each in layers]
        tokens, engines = self._sample()
        for hook in hooks:
            hook.remove()
        gaps = []
        for prompt, response, engine in zip(self.prompts, tokens, engines, strict=True):
            logits = self.trainer(torch.tensor([prompt + response.tolist()]), logits_to_keep=TOKENS + 1).logits[0, :-1]
            gaps.append((engine - logits.float().log_softmax(1).gather(1, response[:, None])[:, 0])[engine != 0])
        return round(torch.cat(gaps).abs().mean().item(), 3)

    def _is_quantized(self, fault, layer):
        return fault == "fp8" and getattr(layer, "quant_method", None) and not hasattr(layer, "k_scale")

    def _changed(self, fault, name, weight):
        is_router = name.endswith("gate.weight")
        is_random = {
            "all weights are random": True,
            "one layer's attention is random": "layers.0.self_attn" in name,
            "the routers are random": is_router,
        }
        if is_random.get(fault):
            return torch.empty_like(weight).uniform_(-1e-3, 1e-3)  # as SGLang's dummy load
        if fault == "fp8" and ".layers." in name and weight.dim() > 1 and not is_router:
            return in_fp8(weight, 128)
        if fault == "queries and keys are swapped" and "qkv_proj" in name:
            config = self.trainer.config
            queries, rest = config.hidden_size, (len(weight) - config.hidden_size) // 2
            query, key, value = weight.split([queries, rest, rest])
            return torch.cat([key, query, value])
        return weight.roll(1, 0) if fault == "the experts are in another order" and ".experts." in name else weight

    def _sample(self):
        self.runner.req_to_token_pool.clear()
        self.runner.token_to_kv_pool_allocator.clear()
        requests = bench_one_batch.prepare_synthetic_inputs_for_latency_test(0, 0, [*map(list, self.prompts)])
        _, logits, batch = bench_one_batch.extend(requests, self.runner)
        tokens, logprobs = [], []
        for _ in range(TOKENS):
            tokens.append(logits.softmax(1).multinomial(1))
            logprobs.append(logits.log_softmax(1).gather(1, tokens[-1]))
            _, logits = bench_one_batch.decode(tokens[-1][:, 0], batch, self.runner)
        return torch.cat(tokens, 1), torch.cat(logprobs, 1)
