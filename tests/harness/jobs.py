"""verl's real config."""

from pathlib import Path

from verl_sglang_fast.cli.plan.compose import compose_job
from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine

RECIPES = Path(__file__).parents[2] / "recipes"
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MEGATRON, OURS = f"{ACTOR}.megatron", f"+{ROLLOUT}.custom.sglang_fast"
OFFLOADED = [f"{MEGATRON}.param_offload=True", f"{MEGATRON}.optimizer_offload=True"]
GRPO = ["model_engine=megatron", "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=4"]


def verl_job(*overrides):
    return compose_job(CommandLine(None, [*GRPO, *overrides]))[0]


def agent_loop(tmp_path, name):
    loops = tmp_path / "loops.yaml"
    loops.write_text(f"- {{name: ours, _target_: harness.{name}}}")
    return f"{ROLLOUT}.agent.agent_loop_config_path='{loops}'", f"{ROLLOUT}.agent.default_agent_loop=ours"


def fed_by(backend):
    engine = f"{ROLLOUT}.checkpoint_engine"
    return f"{engine}.backend={backend}", f"{engine}.custom_backend_module=harness.cpu_nccl"


def separate(backend):
    """An engine on a GPU of its own, which a checkpoint engine feeds."""
    return (
        *("trainer.v1.trainer_mode=separate_async", "trainer.v1.separate_async.parameter_sync_step=1"),
        *(f"{ROLLOUT}.nnodes=1", f"{ROLLOUT}.n_gpus_per_node=1", *fed_by(backend)),
    )


def fsdp2():
    """Without the kernels that the portable stack lacks."""
    model = "actor_rollout_ref.model"
    return (
        f"{ACTOR}.strategy=fsdp2",
        *(f"{ACTOR}.use_torch_compile=False", f"{ACTOR}.fsdp_config.use_torch_compile=False"),
        *(f"{model}.use_remove_padding=False", f"+{model}.override_config.attn_implementation=sdpa"),
    )


def fsdp2_with_an_adapter(device):
    model = "actor_rollout_ref.model"
    return (
        *fsdp2(),
        *(f"{model}.lora_rank=16", f"{model}.lora_alpha=64", f"{model}.target_modules=[o_proj,down_proj]"),
        f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend={'triton' if device == 'cuda' else 'torch_native'}",
        f"{ROLLOUT}.load_format=dummy",
    )
