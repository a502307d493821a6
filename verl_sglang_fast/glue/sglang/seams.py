"""All that we touch in SGLang from 0.5.12 on, and in its memory saver. docs/new-releases.md says how to extend it."""

from verl_sglang_fast.glue.seam import CORE, DRAFT, LORA, ROUTER_REPLAY, STANDALONE, TUNING, VARIANT, Feature, SeamTable

SEAMS = SeamTable()
POOL_FOR_EACH_TAG = Feature("a memory pool for each tag", "the memory saver is left as it is")
RAGGED_LAYERS = Feature("leaving ragged layers out of FP8", "they must be named in SGLANG_FP8_IGNORED_LAYERS")
IDLE_WAIT = Feature("waiting for an idle scheduler", "a sleep just after the last response can kill the engine")
STATE_POOL = Feature("the size of the pool for recurrent state", "the check before waking leaves it out")
QUICK_ABORT = Feature("a quick end of running requests", "each pause takes a second longer")
PROGRESS = Feature("noticing an engine that produces nothing", "only SGLang's own watchdog does")
ADAPTER_SIZE = Feature("the size of the pool for LoRA adapters", "the budget leaves it out")

_SRT = "sglang.srt"
_REQUESTS = f"{_SRT}.managers.io_struct"
_RUNNER = f"{_SRT}.model_executor.model_runner:ModelRunner"
_LOADER = f"{_SRT}.model_loader.loader"
_GROUPS = f"{_SRT}.distributed.parallel_state"
_UPDATER = f"{_SRT}.model_executor.model_runner_components.weight_updater:WeightUpdater"
_SLEEP = f"{_SRT}.managers.scheduler_update_weights_mixin", f"{_SRT}.managers.scheduler_components.weight_updater"


def _argument(name: str, group: str) -> tuple[str, str]:
    """From 0.5.20, `ServerArgs` is put together from groups of fields."""
    return f"{_SRT}.server_args:ServerArgs.{name}", f"{_SRT}.arg_groups.fields.{group}.{name}"


# Starting a server
SERVER_ARGS = SEAMS.add(CORE, f"{_SRT}.server_args:ServerArgs")
ARGS_IN_ONE_DATACLASS = SEAMS.add(VARIANT, f"{_SRT}.server_args:ServerArgs.model_path")
SEAMS.add(CORE, *_argument("custom_weight_loader", "model:Model"))
SEAMS.add(CORE, *_argument("disable_shared_experts_fusion", "exec_:ExecMoe"))
SEAMS.add(CORE, *_argument("enable_memory_saver", "exec_:ExecFeatures"))
SEAMS.add(CORE, *_argument("enable_weights_cpu_backup", "exec_:ExecFeatures"))
SEAMS.add(CORE, *_argument("enable_draft_weights_cpu_backup", "exec_:ExecFeatures"))
SEAMS.add(CORE, *_argument("mem_fraction_static", "schedule:Schedule"))
SEAMS.add(CORE, *_argument("max_total_tokens", "schedule:Schedule"))
SEAMS.add(CORE, f"{_SRT}.managers.scheduler:load_plugins")
SEAMS.add_all(CORE, f"{_SRT}.plugins.hook_registry", "HookRegistry.register HookType.AROUND")
SEAMS.add(CORE, f"{_SRT}.managers.tokenizer_manager:TokenizerManager.get_internal_state")
SEAMS.add(CORE, f"{_SRT}.managers.tokenizer_manager:TokenizerManager.context_len")
SEAMS.add(ROUTER_REPLAY, f"{_SRT}.managers.tokenizer_manager:TokenizerManager.generate_request")
FLUSH_WHEN_IDLE = SEAMS.add(IDLE_WAIT, f"{_SRT}.managers.tokenizer_manager:TokenizerManager.flush_cache(timeout_s)")
HTTP_FLUSH_WHEN_IDLE = SEAMS.add(IDLE_WAIT, f"{_SRT}.entrypoints.http_server:flush_cache(timeout)")
MAKE_MEMORY_SAVER = SEAMS.add(POOL_FOR_EACH_TAG, "torch_memory_saver.entrypoint:_TorchMemorySaverImpl.__init__")

# Requests. The server ignores a field that it does not know, so each one that we send is here.
SEAMS.add_all(CORE, f"{_REQUESTS}:UpdateWeightsFromTensorReqInput", "serialized_named_tensors load_format flush_cache")
SEAMS.add(CORE, *(f"{_REQUESTS}:UpdateWeightsFromTensorReqInput.{f}" for f in ("disable_draft_model", "selector")))
SEAMS.add(CORE, f"{_REQUESTS}:ReleaseMemoryOccupationReqInput.tags")
SEAMS.add(CORE, f"{_REQUESTS}:ResumeMemoryOccupationReqInput.tags")
SEAMS.add(LORA, f"{_REQUESTS}:UnloadLoRAAdapterReqInput.lora_name")
_LOAD_ADAPTER = f"{_REQUESTS}:LoadLoRAAdapterFromTensorsReqInput"
SEAMS.add_all(LORA, _LOAD_ADAPTER, "lora_name config_dict")
SEAMS.add(LORA, f"{_LOAD_ADAPTER}.serialized_tensors", f"{_LOAD_ADAPTER}.serialized_named_tensors")

# Update sessions, from 0.5.21. A release that has them must have all of `SESSION_SEAMS`.
UPDATE_SESSIONS = SEAMS.add(VARIANT, f"{_REQUESTS}:BeginWeightUpdateReqInput")
SESSION_SEAMS = SeamTable()
SESSION_SEAMS.add(CORE, f"{_REQUESTS}:BeginWeightUpdateReqInput.selector")
END_UPDATE = SESSION_SEAMS.add(CORE, f"{_UPDATER}.end_weight_update")

REQUEST_CLASSES = {
    "update_weights_from_tensor": SEAMS.add(CORE, f"{_REQUESTS}:UpdateWeightsFromTensorReqInput"),
    "release_memory_occupation": SEAMS.add(CORE, f"{_REQUESTS}:ReleaseMemoryOccupationReqInput"),
    "resume_memory_occupation": SEAMS.add(CORE, f"{_REQUESTS}:ResumeMemoryOccupationReqInput"),
    "load_lora_adapter_from_tensors": SEAMS.add(LORA, _LOAD_ADAPTER),
    "unload_lora_adapter": SEAMS.add(LORA, f"{_REQUESTS}:UnloadLoRAAdapterReqInput"),
    "begin_weight_update": UPDATE_SESSIONS,
    "end_weight_update": SESSION_SEAMS.add(CORE, f"{_REQUESTS}:EndWeightUpdateReqInput"),
}
"""By endpoint."""

SEAMS.add_all(
    QUICK_ABORT,
    f"{_SRT}.managers.tokenizer_manager:TokenizerManager",
    "is_pause is_pause_cond model_update_lock abort_request(abort_all)",
)

SEAMS.add_all(
    PROGRESS, f"{_SRT}.managers.tokenizer_manager:TokenizerManager", "is_pause rid_to_state last_receive_tstamp"
)

# Around the requests of an engine on GPUs of its own
SEAMS.add_all(
    STANDALONE,
    f"{_SRT}.managers.tokenizer_manager:TokenizerManager",
    "generate_request is_pause is_pause_cond pause_generation continue_generation server_args",
)
SEAMS.add_all(STANDALONE, _REQUESTS, "PauseGenerationReqInput.mode ContinueGenerationReqInput.torch_empty_cache")
SEAMS.add_all(STANDALONE, f"{_REQUESTS}:GenerateReqInput", "input_ids sampling_params stream extra_key")
SEAMS.add(STANDALONE, f"{_SRT}.sampling.sampling_params:SamplingParams.stream_interval")
_INCREMENTAL = "incremental_streaming_output"
SEAMS.add(
    STANDALONE,
    f"{_SRT}.managers.tokenizer_manager:TokenizerManager.{_INCREMENTAL}",
    f"{_SRT}.server_args:ServerArgs.{_INCREMENTAL}",
)
ENGINE_GROUP = SEAMS.add(STANDALONE, f"{_GROUPS}:get_tp_group")

# In the scheduler
IMAGE_EMBEDDINGS = SEAMS.add(CORE, *(f"{_SRT}.managers.{name}:embedding_cache" for name in ("mm_schedule", "mm_utils")))
SEAMS.add(CORE, f"{_SRT}.mem_cache.multimodal_cache:MultiModalStaticCache.clear")
BEFORE_SLEEP = SEAMS.add(CORE, *(f"{module}:_export_static_state" for module in _SLEEP))
AFTER_WAKING = SEAMS.add(CORE, *(f"{module}:_import_static_state" for module in _SLEEP))
SEAMS.add(CORE, f"{_SRT}.layers.quantization.base_config:QuantizeMethodBase.process_weights_after_loading")
BUILD_MODEL = SEAMS.add(CORE, f"{_LOADER}:_initialize_model(load_config)")
RANDOMISE = SEAMS.add(CORE, f"{_LOADER}:initialize_dummy_weights")
CHOOSE_FP8_METHOD = SEAMS.add(RAGGED_LAYERS, f"{_SRT}.layers.quantization.fp8:Fp8Config.get_quant_method(prefix)")
UNQUANTIZED_LINEAR = SEAMS.add(RAGGED_LAYERS, f"{_SRT}.layers.quantization.unquant:UnquantizedLinearMethod")
REPORT_SIZES = SEAMS.add(STATE_POOL, f"{_SRT}.managers.scheduler:Scheduler.get_internal_state")
SEAMS.add(STATE_POOL, f"{_SRT}.managers.scheduler:Scheduler.req_to_token_pool")
SEAMS.add_all(STATE_POOL, f"{_SRT}.mem_cache.memory_pool", "HybridReqToTokenPool.mamba_pool MambaPool.mem_usage")
FILL_ADAPTER = SEAMS.add(LORA, f"{_SRT}.lora.lora_manager:LoRAManager.load_lora_weights_from_tensors(tensors)")
SEAMS.add_all(LORA, f"{_SRT}.lora.lora_manager:LoRAManager", "loras lora_modules")
SEAMS.add_all(LORA, f"{_SRT}.lora.lora:LoRAAdapter", "layers embedding_layers added_tokens_embeddings")
LAYER_OF = SEAMS.add(LORA, f"{_SRT}.lora.lora:get_layer_id")
WAIT_FOR_UNLOAD = SEAMS.add(LORA, f"{_SRT}.lora.lora_registry:LoRARegistry.wait_for_unload")
WRAP_EXPERTS = SEAMS.add(VARIANT, f"{_SRT}.lora.layers:FusedMoEWithLoRA.__init__")
LOAD_MODEL = SEAMS.add(DRAFT, f"{_RUNNER}.load_model")
SEAMS.add_all(DRAFT, _RUNNER, "model is_draft_worker")

# The model on meta tensors
SEAMS.add(TUNING, f"{_SRT}.models.registry")
SEAMS.add(TUNING, f"{_SRT}.configs.load_config:LoadConfig")
SEAMS.add_all(TUNING, f"{_SRT}.configs.model_config", "AttentionArch ModelConfig.from_server_args")
SEAMS.add_all(TUNING, _GROUPS, "_WORLD initialize_model_parallel")
MAKE_GROUP = SEAMS.add(TUNING, f"{_GROUPS}:init_model_parallel_group")
SEAMS.add(TUNING, f"{_SRT}.layers.dp_attention:initialize_dp_attention")
SEAMS.add(TUNING, f"{_SRT}.model_executor.pool_configurator:DefaultPoolConfigurator._cell_size")
SEAMS.add(TUNING, f"{_SRT}.model_executor.pool_configurator:create_memory_pool_configurator")
SIZE_STATE_POOL = SEAMS.add(
    TUNING,
    f"{_SRT}.mem_cache.kv_cache_configurator:KVCacheConfigurator._handle_max_mamba_cache",
    f"{_RUNNER}.handle_max_mamba_cache",
)
ADAPTER_POOL = SEAMS.add(ADAPTER_SIZE, f"{_SRT}.lora.mem_pool:LoRAMemoryPool")
SEAMS.add_all(
    ADAPTER_SIZE, f"{_SRT}.lora.utils", "EMBEDDING_NAMES auto_detect_lora_target_modules get_normalized_target_modules"
)
SET_MOE_SETTINGS = SEAMS.add(TUNING, f"{_SRT}.layers.moe.utils:initialize_moe_config")
MAKE_DISPATCHER = SEAMS.add(TUNING, f"{_SRT}.layers.moe.fused_moe_triton.layer:create_moe_dispatcher")
SEAMS.add(TUNING, f"{_SRT}.model_loader.utils:set_default_torch_dtype")
SEAMS.add(TUNING, f"{_SRT}.speculative.spec_info:SpeculativeAlgorithm.from_string")
SEAMS.add(TUNING, f"{_RUNNER}.configure_kv_cache_dtype")
SEAMS.add(TUNING, f"{_LOADER}:_get_quantization_config")
DERIVE_TENSORS = SEAMS.add(TUNING, f"{_LOADER}:_post_load_weights", f"{_LOADER}:post_load_weights")
SET_GLOBAL_ARGS = SEAMS.add(TUNING, f"{_SRT}.server_args:set_global_server_args_for_scheduler")
ATTENTION_SIZE = SEAMS.add(VARIANT, f"{_SRT}.layers.dp_attention:get_attention_tp_size")
PARALLEL_CONTEXT = SEAMS.add(VARIANT, f"{_SRT}.runtime_context:get_parallel")
RUNTIME_CONTEXT = SEAMS.add(VARIANT, f"{_SRT}.runtime_context:get_context")
MOE_SETTINGS_TAKE_ARGS = SEAMS.add(VARIANT, f"{_SRT}.layers.moe.utils:initialize_moe_config(server_args)")
DRAFT_STATES = SEAMS.add(
    VARIANT, f"{_SRT}.model_executor.model_runner_components.spec_aux_hidden_state:SpecAuxHiddenStateConfig"
)
RESET_CONTEXT = SEAMS.add(VARIANT, f"{_SRT}.runtime_context:reset_context")
PUBLISH_WITH_RANKS = SEAMS.add(VARIANT, f"{_SRT}.runtime_context:publish(ranks)")
SPAWN_RANKS = SEAMS.add(VARIANT, f"{_SRT}.runtime_context:SpawnRanks")
GROUPS_TAKE_SIZES = SEAMS.add(VARIANT, f"{_GROUPS}:initialize_model_parallel(tensor_model_parallel_size)")
ATTENTION_TAKES_CONFIG = SEAMS.add(VARIANT, f"{_SRT}.layers.dp_attention:initialize_dp_attention(model_config)")
RESOLVE_LAYERS = SEAMS.add(VARIANT, f"{_SRT}.model_executor.model_runner_components.layer_setup:resolve_layer_indices")
CACHE_CONFIGURATOR = SEAMS.add(VARIANT, f"{_SRT}.mem_cache.kv_cache_configurator:KVCacheConfigurator")
