"""The oracle, inside SGLang's real scheduler. A test reaches it through the engine's `collective_rpc`."""

import json
import multiprocessing
import sys
from pathlib import Path
from unittest import mock

import psutil
import sglang.srt.models.registry  # noqa: F401
import torch
from harness.oracle import bits, tensors_of
from safetensors.torch import load_file
from sglang.srt.layers import rotary_embedding
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_loader import loader
from sglang.srt.models import deepseek_v2

UNPATCHED_LOAD = deepseek_v2.DeepseekV2ForCausalLM.load_weights
progress_bars = []
addresses = {}


def watch(items, desc):
    progress_bars.append(desc)
    return items


deepseek_v2.tqdm = watch
# A failed scheduler signals its parent, which must be the worker that asked for it and not the fork server.
psutil.Process.parent = lambda process: psutil.Process(multiprocessing.parent_process().pid)


def fresh_model(runner, folder):
    """Loaded from the files, in one call of SGLang's own loader."""
    with mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True), loader.set_default_torch_dtype(torch.bfloat16):
        model = loader._initialize_model(runner.model_config, runner.load_config)
    load = UNPATCHED_LOAD if isinstance(model, deepseek_v2.DeepseekV2ForCausalLM) else type(model).load_weights
    load(model, sorted(load_file(Path(folder, "model.safetensors")).items()))
    return model


def inspect(scheduler, parameters):
    """Writes what this rank finds. A tensor that has moved is wrong too, since that would break CUDA graphs."""
    runner = scheduler.tp_worker.worker.model_runner
    now = tensors_of(runner.model)
    for name, tensor in now.items():
        addresses.setdefault(name, (tensor, tensor.data_ptr()))
    ours = sys.modules.get("verl_sglang_fast.glue.sglang.scheduler")
    receiver = getattr(ours, "_receivers", {}).get(runner.model)
    found = {
        "progress_bars": list(progress_bars),
        "fused": getattr(runner.model, "n_share_experts_fusion", getattr(runner.model, "num_fused_shared_experts", 0)),
        "weights": sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in now.values()}),
        "cache": int(torch.tensor(runner.token_to_kv_pool.get_kv_size_bytes()).sum()),
        "saved": receiver.sleep_backup.nbytes if receiver else None,
        "tokens": runner.max_total_num_tokens,
        "fraction": runner.server_args.mem_fraction_static,
    }
    if parameters["folder"]:
        expected = tensors_of(fresh_model(runner, parameters["folder"]))
        found["wrong"] = sorted(
            name
            for name in now.keys() | expected.keys()
            if not torch.equal(bits(now[name]), bits(expected[name])) or now[name].data_ptr() != addresses[name][1]
        )
    Path(parameters["into"], f"{scheduler.tp_rank}.json").write_text(json.dumps(found))


Scheduler.inspect = inspect
