"""What transformers makes of the answers that a job's engines gave."""

import json
from statistics import median

import torch
import transformers

from verl_sglang_fast.portable.tiny_models import make_checkpoint, tiny_config


def read_lines(path):
    """As bytes, since `str.splitlines` also splits at U+0085 and U+2028, which a sampled response may hold."""
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@torch.no_grad()
def logprob_error(folder, answers):
    """That which nine tokens in ten stay within. Rounding sends the odd one to another expert."""
    model, errors = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for answer in answers:
        logits = model(torch.tensor([answer["prompt"] + answer["tokens"]])).logits[0, len(answer["prompt"]) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(answer["tokens"])[:, None])[:, 0]
        errors += (expected - torch.tensor(answer["logprobs"])).abs().nan_to_num(float("inf")).tolist()
    return sorted(errors)[len(errors) * 9 // 10]


def make_scorer(folder):
    """A discriminative reward model."""
    make_checkpoint(folder, "qwen3")  # for its tokenizer
    (folder / "model.safetensors.index.json").unlink()
    config = transformers.AutoConfig.for_model(**tiny_config("qwen3", model_type="llama", num_labels=1))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


@torch.no_grad()
def score_error(folder, samples):
    """For samples as verl dumps them. The median, since the dump leaves out the special tokens that a few have."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer, errors = transformers.AutoTokenizer.from_pretrained(folder), []
    for sample in samples:
        text = f"{sample['input'].removesuffix('> ')}{sample['output']}\n"
        errors.append(abs(model(torch.tensor([tokenizer.encode(text)])).logits.item() - sample["score"]))
    return median(errors)
