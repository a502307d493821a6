"""All that we touch in verl from 0.9.0 on, and in the libraries around it."""

from verl_sglang_fast.glue.seam import (
    CORE,
    DISAGGREGATION,
    FP8,
    FSDP,
    LORA,
    MEGATRON,
    OFFLOAD,
    PLAN,
    ROUTER_REPLAY,
    STANDALONE,
    VARIANT,
    Feature,
    SeamTable,
)
from verl_sglang_fast.packages import module_file

SEAMS = SeamTable()

METRICS = Feature("our metrics", "they do not reach verl's logger")
VIDEO = Feature("sending processed video", "video goes to SGLang as verl sends it to any rollout")
TEACHERS = Feature("mending a teacher's requests", "they go to SGLang as verl makes them")
OLD_SCRIPTS = Feature("explaining removed settings", "Hydra's own message stands")
OWN_TOKENIZER = Feature("running Moonlight's own tokenizer", "transformers chooses the tokenizer")
PLAIN_TURNS = Feature("joining Moonlight's turns without DeepSeek's tokens", "verl chooses how to join them")
POLLING = Feature("starting to train as soon as a batch is complete", "verl looks for it every 2 s")
BALANCING = Feature("balancing a batch quickly", "verl's slower way gives the same result")
SHORT_PAUSES = Feature("short garbage collections in verl's driver and workers", "some steps wait for a long one")
EARLY_IMPORT = Feature("importing SGLang while the trainer is built", "the driver imports it afterwards")
AGREEMENT = Feature("comparing the engine's probabilities with the trainer's", "they are not compared")
RESTARTS = Feature("replacing an engine that has failed", "the job ends with it")
GENERATION_ONLY = Feature("main_generation_server", "that entry point needs rollout.name=sglang")

_ROLLOUT = "verl.workers.rollout"
_SERVER = f"{_ROLLOUT}.sglang_rollout.async_sglang_server"
_MEGATRON = "verl.workers.engine.megatron.transformer_impl"

SGLANG_MODULES = tuple(
    f"{_ROLLOUT}.sglang_rollout.{name}" for name in ("async_sglang_server", "http_server_engine", "sglang_rollout")
)
"""We subclass these, so the installed SGLang must have all that they import."""

# Registration, and the checks before Ray starts
SEAMS.add(CORE, f"{_ROLLOUT}.base:_ROLLOUT_REGISTRY")
SEAMS.add_all(CORE, f"{_ROLLOUT}.replica", "RolloutReplicaRegistry.register(loader) RolloutReplicaRegistry.get")
VALIDATE_CONFIG = SEAMS.add(CORE, "verl.utils.config:validate_config(config)")
RUN_PPO = SEAMS.add(CORE, "verl.trainer.main_ppo:run_ppo(config)")
SEAMS.add(CORE, "verl.trainer.main_ppo:run_ppo(task_runner_class)")
COMPOSE_CONFIG = SEAMS.add(OLD_SCRIPTS, "hydra._internal.hydra:Hydra.compose_config(overrides)")
RUN_JOB = SEAMS.add(GENERATION_ONLY, "hydra._internal.hydra:run_job(config)")
SEAMS.add(PLAN, "verl.utils.model:get_hf_auto_model_class")

# The classes that we subclass
SEAMS.add_all(CORE, f"{_ROLLOUT}.replica", "RolloutMode.HYBRID RolloutMode.COLOCATED TokenOutput")
SEAMS.add_all(
    CORE,
    f"{_SERVER}:SGLangReplica",
    "init_hybrid launch_servers sleep server_class server_handle workers rollout_mode replica_rank "
    "is_reward_model is_teacher_model",
)
SEAMS.add_all(
    CORE,
    f"{_SERVER}:SGLangHttpServer",
    "launch_server(master_address) generate sleep wake_up release_kv_cache resume_kv_cache clear_kv_cache "
    "abort_all_requests set_global_steps get_server_address tokenizer_manager node_rank workers base_gpu_id",
)
SERVER_ARGS = SEAMS.add(CORE, f"{_SERVER}:ServerArgs")
SEAMS.add_all(
    CORE,
    f"{_ROLLOUT}.sglang_rollout.sglang_rollout:ServerAdapter",
    "resume(tags) release update_weights(global_steps) rollout_rank sleep_level",
)
LORA_NAME = SEAMS.add(LORA, f"{_ROLLOUT}.sglang_rollout.utils:SGLANG_LORA_NAME")
SEAMS.add(ROUTER_REPLAY, "verl.workers.config.rollout:RolloutConfig.skip_tokenizer_init")
SEAMS.add(CORE, "verl.workers.config.rollout:RolloutConfig.custom")

# Workers and their trainers
SEAMS.add(CORE, "verl.single_controller.base.worker:Worker.execute_with_func_generator")
INIT_MODEL = SEAMS.add(CORE, "verl.workers.engine_workers:ActorRolloutRefWorker.init_model")
SEAMS.add_all(CORE, "verl.workers.engine_workers:ActorRolloutRefWorker", "config actor ref rollout")
SEAMS.add(CORE, "verl.workers.engine_workers:TrainingWorker.engine")
SEAMS.add(CORE, "verl.checkpoint_engine.base:CheckpointEngineWorker.server_adapter")
SEAMS.add_all(CORE, "verl.workers.engine.base:BaseEngine", "get_per_tensor_param is_param_offload_enabled to")
SEAMS.add_all(
    CORE, "verl.utils.device", "get_device_id get_device_name get_vendor get_torch_device get_visible_devices_keyword"
)
SEAMS.add_all(CORE, "verl.workers.engine.base", "EngineRegistry._engines EngineRegistry.register(vendor)")
SEAMS.add(CORE, "verl.plugin.platform:get_platform")
SEAMS.add(CORE, "verl.utils.fs:copy_to_local(use_shm)")
SEAMS.add(CORE, "verl.workers.engine.base:BaseEngine.forward_backward_batch(loss_function)")
SEAMS.add(CORE, "verl.workers.engine_workers:ActorRolloutRefWorker.update_weights")
RESPONSES_OF = SEAMS.add(AGREEMENT, "verl.workers.utils.padding:no_padding_2_padding")
SEAMS.add(FSDP, "verl.utils.fsdp_utils:fsdp_version")
SEAMS.add(FSDP, "verl.workers.engine.fsdp.transformer_impl:FSDPEngine.get_per_tensor_param")
UNFUSE_EXPERTS = SEAMS.add(VARIANT, "verl.workers.engine.fsdp.transformer_impl:unfuse_moe_params")
_FSDP_SAVES = "verl.utils.checkpoint.fsdp_checkpoint_manager"
_ANY_MANAGER = "verl.utils.checkpoint.checkpoint_manager:BaseCheckpointManager"
SAVE_FSDP_CHECKPOINT = SEAMS.add(FSDP, f"{_FSDP_SAVES}:FSDPCheckpointManager.save_checkpoint(local_path)")
WHOLE_STATE = SEAMS.add(FSDP, f"{_FSDP_SAVES}:get_fsdp_full_state_dict")
SAVE_MODEL_CODE = SEAMS.add(VARIANT, f"{_FSDP_SAVES}:custom_object_save")
REGISTER_CHECKPOINT = SEAMS.add(FSDP, f"{_ANY_MANAGER}.register_checkpoint")
SAVES_LORA_ONLY = SEAMS.add(VARIANT, f"{_ANY_MANAGER}.should_save_lora_only")
PARAMETER_NAMES = SEAMS.add(FSDP, "torch.distributed.fsdp._common_utils:_get_param_to_fqns")
SEAMS.add(FSDP, "verl.workers.engine.fsdp.transformer_impl:FSDPEngine._build_module")
IS_REMOTE_CODE = SEAMS.add(VARIANT, "transformers.modeling_utils:PreTrainedModel.is_remote_code")
REVERT_CONVERSION = SEAMS.add(FSDP, "transformers.core_model_loading:revert_weight_conversion")
SEAMS.add_all(
    MEGATRON, f"{_MEGATRON}:MegatronEngine", "module bridge vanilla_bridge peft_cls train_mode optimizer_step"
)
_MANAGER = "verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager"
SAVE_CHECKPOINT = SEAMS.add(MEGATRON, f"{_MANAGER}.save_checkpoint(local_path)")
DISPATCH_FINALIZE = SEAMS.add(MEGATRON, f"{_MANAGER}._dispatch_finalize")
SAVE_WEIGHTS = SEAMS.add(MEGATRON, f"{_MANAGER}._save_model_as_hf_via_bridge")
LOAD_CHECKPOINT = SEAMS.add(MEGATRON, f"{_MANAGER}.load_checkpoint")
SEAMS.add_all(
    MEGATRON,
    _MANAGER,
    "model optimizer bridge vanilla_bridge peft_cls hf_config checkpoint_config "
    "checkpoint_load_contents should_load_optimizer should_save_model should_save_dist_ckpt_model "
    "use_megatron_fsdp _build_model_sharded_state_dict _build_sharded_state_dict_metadata",
)
RELOAD_PARAMETERS = SEAMS.add(MEGATRON, f"{_MEGATRON}:load_megatron_model_to_gpu(load_grad)")
SEAMS.add_all(
    MEGATRON,
    "verl.utils.megatron_utils",
    "load_megatron_copy_params load_megatron_model_to_gpu load_megatron_optimizer offload_megatron_optimizer",
)
SEAMS.add_all(
    OFFLOAD,
    f"{_MEGATRON}:MegatronEngine",
    "initialize mode optimizer checkpoint_config save_checkpoint load_checkpoint "
    "_is_offload_param _is_offload_optimizer",
)
SEAMS.add(OFFLOAD, "verl.trainer.config:CheckpointConfig.async_save")
FP8_KERNEL = SEAMS.add(FP8, "verl.utils.kernel.fp8_kernel:scaled_fp8_blockwise")
SEAMS.add(FP8, "verl.utils.sglang.sglang_fp8_utils:build_sglang_fp8_quant_config")

# Our checkpoint engine
_CHECKPOINT = "verl.checkpoint_engine.base"
SEAMS.add_all(STANDALONE, _CHECKPOINT, "CheckpointEngineRegistry.register CheckpointEngineWorker.checkpoint_engine")
SEAMS.add_all(
    STANDALONE,
    f"{_CHECKPOINT}:CheckpointEngine",
    "prepare build_topology init_process_group finalize send_weights receive_weights",
)
SEAMS.add_all(STANDALONE, f"{_CHECKPOINT}:CheckpointEngineManager", "backend actor_wg replicas")
BUILD_GROUP = SEAMS.add(STANDALONE, f"{_CHECKPOINT}:CheckpointEngineManager.build_process_group(rollout)")
UPDATE_REPLICAS = SEAMS.add(STANDALONE, f"{_CHECKPOINT}:CheckpointEngineManager.update_weights(global_steps)")
SEAMS.add(STANDALONE, f"{_CHECKPOINT}:CheckpointEngineWorker.execute_checkpoint_engine")
SEAMS.add(STANDALONE, "verl.utils.ray_utils:auto_await")
SEAMS.add_all(STANDALONE, f"{_SERVER}:SGLangHttpServer", "resume_generation global_steps")
GENERATE_IN_PARTS = SEAMS.add(STANDALONE, f"{_ROLLOUT}.llm_server:FullyAsyncLLMServerClient.generate")
SEAMS.add_all(
    STANDALONE, "verl.workers.engine_workers:ActorRolloutRefWorker", "checkpoint_engine execute_checkpoint_engine"
)
SEAMS.add_all(STANDALONE, f"{_ROLLOUT}.replica", "RolloutMode.STANDALONE")
SEAMS.add_all(STANDALONE, f"{_SERVER}:SGLangReplica", "abort_all_requests resume_generation")
SEAMS.add(STANDALONE, "verl.utils.net_utils:get_free_port")

# Replacing an engine
SEAMS.add(RESTARTS, f"{_CHECKPOINT}:CheckpointEngineManager.update_weights(global_steps)")
ACQUIRE_SERVER = SEAMS.add(RESTARTS, f"{_ROLLOUT}.llm_server:LLMServerClient._acquire_server(request_id)")
CALL_WORKERS = SEAMS.add(RESTARTS, "verl.single_controller.ray.base:RayWorkerGroup.execute_all_async(method_name)")
SEAMS.add(RESTARTS, "verl.trainer.ppo.v1.trainer_base:PPOTrainer.fit")
SEAMS.add(RESTARTS, f"{_SERVER}:SGLangHttpServer.get_master_address")
SEAMS.add(RESTARTS, "verl.workers.engine_workers:ActorRolloutRefWorker.base_sync_done")

# Engines for prefill and for decode
CHECK_ROLLOUT = SEAMS.add(DISAGGREGATION, "verl.workers.config.rollout:RolloutConfig.__post_init__")
REPLICA_CLASS = SEAMS.add(DISAGGREGATION, f"{_ROLLOUT}.llm_server:get_rollout_replica_class(disaggregation_enabled)")
SEAMS.add(DISAGGREGATION, f"{_ROLLOUT}.sglang_rollout.sglang_pd_replica:SGLangPDReplica.servers")
SEAMS.add(DISAGGREGATION, f"{_SERVER}:SGLangHttpServer.set_pd_peer")

# Where verl asks for the name "sglang", and other repairs
DRIVERS = SEAMS.add(METRICS, "verl.trainer.ppo.v1.trainer_base:TRAINER_REGISTRY")
SEAMS.add(METRICS, "verl.trainer.ppo.v1.trainer_base:PPOTrainer._consume_sync_metrics")
LOG_METRICS = SEAMS.add(METRICS, "verl.utils.tracking:Tracking.log(data)")
SEAMS.add(SHORT_PAUSES, "verl.trainer.ppo.v1.trainer_base:PPOTrainer.init")
SCORE_RESPONSE = SEAMS.add(SHORT_PAUSES, "verl.experimental.agent_loop.agent_loop:AgentLoopWorker._compute_score")
INIT_REWARD_WORKER = SEAMS.add(SHORT_PAUSES, "verl.experimental.reward_loop.reward_loop:RewardLoopWorker.__init__")
SPAWN_WORKERS = SEAMS.add(EARLY_IMPORT, "verl.single_controller.ray.base:RayWorkerGroup.spawn")
SEAMS.add(POLLING, "verl.trainer.ppo.v1.trainer_base:PPOTrainer._build_replay_buffer")
SEAMS.add_all(
    POLLING, "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer", "poll_interval _sync_metadata_from_transfer_queue"
)
SEAMS.add(BALANCING, "verl.trainer.ppo.v1.trainer_base:PPOTrainer._balance_batch")
PARTITION = SEAMS.add(BALANCING, "verl.trainer.ppo.v1.trainer_base:get_seqlen_balanced_partitions")
GENERATE = SEAMS.add(VIDEO, f"{_ROLLOUT}.llm_server:LLMServerClient.generate(video_data)")
PROCESSED_VIDEO = SEAMS.add(VIDEO, "verl.experimental.agent_loop.agent_loop:AgentLoopOutput.mm_processor_output")
TEACHER_REQUEST = SEAMS.add(TEACHERS, "verl.experimental.teacher_loop.teacher_manager:_get_teacher_sampling_params")
_WIRING = "verl.utils.tokenizer.continuous_token_wiring"
TOKEN_BUILDER = SEAMS.add(PLAIN_TURNS, f"{_WIRING}:create_continuous_token_builder(hf_model_type)")
DEEPSEEK_EOS = SEAMS.add(PLAIN_TURNS, f"{_WIRING}:DeepSeekContinuousTokenBuilder._EOS_TOKEN")
SEAMS.add(OWN_TOKENIZER, "transformers.models.auto.tokenization_auto:MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS")
BYTES_TO_UNICODE = SEAMS.add(OWN_TOKENIZER, "transformers.convert_slow_tokenizer:bytes_to_unicode")


def sglang_modules_contain(code: str) -> bool:
    files = filter(None, map(module_file, SGLANG_MODULES))
    return any(code.encode() in file.read_bytes() for file in files)
