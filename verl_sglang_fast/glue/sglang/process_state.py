"""Make this process one rank of an engine, as far as building a model needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention

from verl_sglang_fast.glue.sglang import seams

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def publish(server_args: ServerArgs, rank: int) -> None:
    """Call it before the process groups are made."""
    if seams.RESET_CONTEXT.exists:  # it would keep the sizes of an earlier engine
        seams.RESET_CONTEXT.get()()
    if seams.PUBLISH_WITH_RANKS.exists:
        ranks = seams.SPAWN_RANKS.get()(world_rank=rank, gpu_id=0)
        seams.PUBLISH_WITH_RANKS.get()(server_args, role="scheduler", ranks=ranks)
    else:
        seams.SET_GLOBAL_ARGS.get()(server_args)


def set_world_group(group: object) -> None:
    """In place of `init_distributed_environment`, for a process that talks to no other."""
    parallel_state._WORLD = group
    if seams.PUBLISH_WITH_RANKS.exists:
        seams.PARALLEL_CONTEXT.get()().override_permanently(world_group=group)


def make_groups(server_args: ServerArgs) -> None:
    """SGLang's model-parallel groups, over gloo."""
    if not seams.GROUPS_TAKE_SIZES.exists:  # it reads what was published
        parallel_state.initialize_model_parallel(backend="gloo")
        return
    parallel_state.initialize_model_parallel(
        server_args.tp_size,
        expert_model_parallel_size=server_args.ep_size,
        attention_data_parallel_size=server_args.dp_size if server_args.enable_dp_attention else 1,
        backend="gloo",
    )


def set_up_attention(server_args: ServerArgs) -> ModelConfig:
    """Call it after `make_groups`."""
    config = ModelConfig.from_server_args(server_args)
    if seams.ATTENTION_TAKES_CONFIG.exists:
        initialize_dp_attention(server_args, config)
    else:
        initialize_dp_attention(server_args)
    return config


def set_up_moe(server_args: ServerArgs) -> None:
    """The back ends of the experts, on which their shapes and those of the shared experts depend."""
    set_settings = seams.SET_MOE_SETTINGS.get()
    if seams.MOE_SETTINGS_TAKE_ARGS.exists:
        set_settings(server_args)
    else:
        set_settings()


def attention_size() -> int:
    """The ranks that share one sequence's attention."""
    if seams.ATTENTION_SIZE.exists:
        return int(seams.ATTENTION_SIZE.get()())
    return int(seams.PARALLEL_CONTEXT.get()().attn_tp_size)
