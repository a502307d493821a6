"""SGLang's real model class as any one rank of an engine, on meta tensors."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import sglang.srt.models.registry  # noqa: F401  (it imports every model, which fails under a meta default device)
import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

from verl_sglang_fast.glue.sglang_client import with_our_server_args
from verl_sglang_fast.portable.environment import default_device, sglang_arguments


def meta_engine(folder: Path, rank: int, size: int) -> Any:
    """Only the process groups are stand-ins: loading weights asks them for ranks and sends nothing."""

    def group_of(groups: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        members = next(members for members in groups if rank in members)
        return SimpleNamespace(
            rank=rank,
            ranks=members,
            local_rank=0,
            rank_in_group=members.index(rank),
            world_size=len(members),
            is_first_rank=rank == members[0],
            is_last_rank=rank == members[-1],
            **dict.fromkeys(("device_group", "cpu_group", "pynccl_comm")),
        )

    for name, value in vars(parallel_state).items():
        if isinstance(value, SimpleNamespace):  # left by an earlier call
            setattr(parallel_state, name, None)
    parallel_state._WORLD = group_of([list(range(size))])
    with (
        mock.patch.object(parallel_state, "init_model_parallel_group", group_of),
        mock.patch.multiple("torch.distributed", is_initialized=lambda: True, get_world_size=lambda: size),
    ):
        parallel_state.initialize_model_parallel(size, backend="gloo")

    arguments = with_our_server_args({**sglang_arguments(default_device()), "tp_size": size})
    server_args = ServerArgs(model_path=str(folder), **arguments)
    set_global_server_args_for_scheduler(server_args)
    config = ModelConfig.from_server_args(server_args)
    initialize_dp_attention(server_args, config)
    with set_default_torch_dtype(config.dtype), torch.device("meta"):
        model = loader._initialize_model(config, LoadConfig())
    loader._post_load_weights(model)  # as at launch, this makes the derived tensors
    return model
