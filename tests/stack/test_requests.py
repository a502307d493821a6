"""What goes to SGLang beside the weights, and what comes back."""

import asyncio
import base64
import dataclasses
import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from verl_sglang_fast.glue.sglang.arguments import LOADER, LOADER_WITH_DRAFT, with_our_server_args
from verl_sglang_fast.glue.sglang.lora import adapter_config, pickle_by_value
from verl_sglang_fast.glue.verl09.fixes.routes import with_decoded_routes
from verl_sglang_fast.portable.environment import default_device, portable_environment


def test_a_loader_given_as_one_string_stays_whole():
    loaders = with_our_server_args({"custom_weight_loader": "their.load"})["custom_weight_loader"]
    assert loaders == ["their.load", LOADER, LOADER_WITH_DRAFT]


@pytest.mark.stack
@pytest.mark.parametrize("form", [lambda config: config, dataclasses.asdict], ids=["verl 0.9.0", "later"])
def test_an_adapters_config_goes_as_json(form):
    from peft import LoraConfig, TaskType

    config = LoraConfig(r=4, task_type=TaskType.CAUSAL_LM, target_modules=["q_proj"])
    sent = json.loads(json.dumps(adapter_config(form(config))))
    assert {"r": 4, "task_type": "CAUSAL_LM", "peft_type": "LORA", "target_modules": ["q_proj"]}.items() <= sent.items()


def adapter():
    values = torch.arange(60.0, device=default_device()).view(6, 10)
    return {
        "plain": values,
        "transposed": values.bfloat16().T,
        "part": values.half()[1:4, 2:3],
        "parameter": torch.nn.Parameter(values + 1),
    }


def test_each_reader_of_an_adapter_gets_values_of_its_own():
    tensors = adapter()
    payload = pickle_by_value(tensors)
    for tensor in (*tensors.values(), *pickle.loads(payload).values()):
        tensor.detach().zero_()
    torch.testing.assert_close(pickle.loads(payload), adapter(), rtol=0, atol=0, check_device=False)


@pytest.mark.stack
def test_sglang_reads_an_adapter_twice_after_a_trainer_with_megatron_has_gone(tmp_path):
    """Nothing shared outlives the sender, so this is also what a rank on another host can do."""
    torch.save(adapter(), tmp_path / "sent")
    send = (
        "import megatron.core, torch; from verl_sglang_fast.glue.sglang.lora import pickle_by_value;"
        "open('payload', 'wb').write(pickle_by_value(torch.load('sent')))"
    )
    receive = (
        "import torch; from sglang.srt.utils import MultiprocessingSerializer as sglang;"
        "torch.save([sglang.deserialize(open('payload', 'rb').read()) for rank in range(2)], 'received')"
    )
    for code in send, receive:
        env = portable_environment(default_device())
        subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "received"), [adapter()] * 2, rtol=0, atol=0, check_device=False)


SHAPES = SimpleNamespace(num_hidden_layers=3, num_experts_per_tok=2)


def decoded(routes, hf_config=SHAPES):
    async def generate_request(request, connection):
        found = {} if routes is None else {"routed_experts": base64.b64encode(routes.int().numpy().tobytes()).decode()}
        yield {"meta_info": found}

    async def ask():
        return await anext(with_decoded_routes(server).tokenizer_manager.generate_request(None, None))

    manager = SimpleNamespace(generate_request=generate_request)
    server = SimpleNamespace(config=None, model_config=SimpleNamespace(hf_config=hf_config), tokenizer_manager=manager)
    return asyncio.run(ask())["meta_info"].get("routed_experts")


@pytest.mark.parametrize("hf_config", [SHAPES, SimpleNamespace(text_config=SHAPES)], ids=["text", "vision"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_routes_have_a_row_for_each_token_and_layer(hf_config, tokens):
    routes = torch.arange(tokens * 6).view(tokens, 3, 2) * 20
    assert torch.equal(decoded(routes, hf_config), routes)


def test_an_aborted_request_has_no_routes():
    assert decoded(None) is None


def test_routes_that_were_never_recorded_are_refused():
    with pytest.raises(RuntimeError, match=r"recorded no routes.*moe_runner_backend=triton"):
        decoded(torch.zeros(5, 3, 2))
