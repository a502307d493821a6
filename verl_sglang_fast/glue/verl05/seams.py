"""All that we touch in verl 0.5.0."""

from verl_sglang_fast.glue.seam import CORE, Feature, SeamTable

SEAMS = SeamTable()
METRICS = Feature("our metrics", "they keep verl's prefix, or do not reach its logger")

_WORKERS = "verl.workers.megatron_workers"
_ROLLOUT = "verl.workers.rollout.sglang_rollout"
_MANAGER = "verl.workers.sharding_manager.megatron_sglang:MegatronSGLangShardingManager"
_AGENT_LOOP = "verl.experimental.agent_loop.agent_loop"
_CONVERTER = "verl.models.mcore.config_converter"

BUILD_ROLLOUT = SEAMS.add(CORE, f"{_WORKERS}:ActorRolloutRefWorker._build_rollout")
BUILD_POLICY = SEAMS.add(CORE, f"{_WORKERS}:ActorRolloutRefWorker._build_model_optimizer")
BUILD_CRITIC = SEAMS.add(CORE, f"{_WORKERS}:CriticWorker._build_critic_model_optimizer")
BUILD_FSDP_POLICY = SEAMS.add(CORE, "verl.workers.fsdp_workers:ActorRolloutRefWorker._build_model_optimizer")
SEAMS.add_all(CORE, "verl.workers.actor.megatron_actor:MegatronPPOActor", "update_policy compute_log_prob(data)")
_SAVES = "verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager"
SAVE_CHECKPOINT = SEAMS.add(CORE, f"{_SAVES}.save_checkpoint")
LOAD_CHECKPOINT = SEAMS.add(CORE, f"{_SAVES}.load_checkpoint")

ROLLOUT_CLASS = SEAMS.add(CORE, f"{_ROLLOUT}:SGLangRollout")
SEAMS.add(CORE, f"{_ROLLOUT}.sglang_rollout:SGLangRollout.sleep")
ENGINE_CLASS = SEAMS.add(CORE, f"{_ROLLOUT}.sglang_rollout:AsyncEngine")
MANAGER_CLASS = SEAMS.add(CORE, _MANAGER)
SEAMS.add_all(CORE, _MANAGER, "wake_up update_weights release_memory actor_module offload_param bridge")
SERVER_CLASS = SEAMS.add(
    CORE, "verl.workers.rollout.async_server:async_server_class", f"{_AGENT_LOOP}:async_server_class"
)

CONFIG_FILTER = SEAMS.add(CORE, f"{_CONVERTER}:check_and_disable_incompatible_configs")
PLAIN_CONFIG = SEAMS.add(CORE, f"{_CONVERTER}:TransformerConfig")
MLA_CONFIG = SEAMS.add(CORE, f"{_CONVERTER}:MLATransformerConfig")

SEAMS.add_all(CORE, "verl.utils.device", "get_device_id get_torch_device")
SEAMS.add_all(
    CORE,
    "verl.utils.megatron_utils",
    "load_megatron_copy_params load_megatron_model_to_gpu offload_megatron_model_to_cpu per_tensor_generator",
)

SEAMS.add(METRICS, "verl.single_controller.base.worker:Worker.execute_with_func_generator")
GENERATE_SEQUENCES = SEAMS.add(METRICS, f"{_AGENT_LOOP}:AgentLoopManager.generate_sequences")
TIMING_METRICS = SEAMS.add(METRICS, "verl.trainer.ppo.ray_trainer:compute_timing_metrics")
