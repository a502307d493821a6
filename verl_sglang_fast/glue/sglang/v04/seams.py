"""All that we touch in SGLang 0.4."""

from verl_sglang_fast.glue.seam import CORE, TUNING, VARIANT, SeamTable

SEAMS = SeamTable()
_SRT = "sglang.srt"

SEAMS.add(CORE, f"{_SRT}.server_args:ServerArgs")
LOADER_HOOK = SEAMS.add(VARIANT, f"{_SRT}.server_args:ServerArgs.custom_weight_loader")
FUSION_SWITCH = SEAMS.add(VARIANT, f"{_SRT}.server_args:ServerArgs.disable_shared_experts_fusion")
MEMORY_TAGS = SEAMS.add(VARIANT, f"{_SRT}.managers.io_struct:ResumeMemoryOccupationReqInput.tags")
SEAMS.add_all(
    CORE,
    f"{_SRT}.managers.io_struct:UpdateWeightsFromTensorReqInput",
    "serialized_named_tensors load_format flush_cache",
)

START_SCHEDULER = SEAMS.add(CORE, f"{_SRT}.entrypoints.engine:run_scheduler_process")
RUN_SCHEDULER = SEAMS.add(CORE, f"{_SRT}.managers.scheduler:run_scheduler_process")
BEFORE_SLEEP = SEAMS.add(CORE, f"{_SRT}.managers.scheduler:_export_static_state")
AFTER_WAKING = SEAMS.add(CORE, f"{_SRT}.managers.scheduler:_import_static_state")
SEAMS.add_all(
    CORE,
    f"{_SRT}.model_executor.model_runner:ModelRunner",
    "initialize load_model update_weights_from_tensor memory_saver_adapter req_to_token_pool token_to_kv_pool",
)
BUILD_MODEL = SEAMS.add(CORE, f"{_SRT}.model_loader.loader:_initialize_model(load_config)")
RANDOMISE = SEAMS.add(CORE, f"{_SRT}.model_loader.loader:initialize_dummy_weights")
SEAMS.add(CORE, f"{_SRT}.torch_memory_saver_adapter:TorchMemorySaverAdapter.create")
SEAMS.add_all(CORE, f"{_SRT}.models.deepseek_v2:DeepseekV2ForCausalLM", "load_weights post_load_weights")

SEAMS.add(TUNING, f"{_SRT}.configs.load_config:LoadConfig")
SEAMS.add_all(TUNING, f"{_SRT}.configs.model_config", "AttentionArch ModelConfig")
SEAMS.add_all(TUNING, f"{_SRT}.distributed.parallel_state", "_TP _PP")
SEAMS.add(TUNING, f"{_SRT}.layers.dp_attention:_ATTN_TP_SIZE")
SEAMS.add(TUNING, f"{_SRT}.layers.rotary_embedding:_ROPE_DICT")
SEAMS.add(TUNING, f"{_SRT}.managers.schedule_batch:global_server_args_dict")
SEAMS.add_all(TUNING, f"{_SRT}.model_loader.utils", "get_model_architecture set_default_torch_dtype")
