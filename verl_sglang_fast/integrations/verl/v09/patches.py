"""Every change that this package makes to verl 0.9.1.

This runs in the middle of `import verl`, in every process, so on import it only sets hooks and
loads nothing heavy. Nothing here acts on a run whose rollout has another name.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.import_hooks import after_import

_TRUSTS_CODE = "VERL_SGLANG_FAST_TRUSTS_CODE"
_last_prepared: list[Any] = []


@after_import("verl.workers.rollout.base")
def _register_adapter(module: Any) -> None:
    # Another verl may lack a name that we use. That must not break `import verl`; the version check reports it.
    registry = getattr(module, "_ROLLOUT_REGISTRY", {})
    registry[ROLLOUT_NAME, "async"] = "verl_sglang_fast.integrations.verl.v09.adapter.FastServerAdapter"


@after_import("verl.workers.rollout.replica")
def _register_replica(module: Any) -> None:
    def load_replica() -> type:
        from verl_sglang_fast.versions import check_versions

        check_versions()
        module.RolloutReplicaRegistry.get("sglang")  # verl prepares SGLang's imports here
        from verl_sglang_fast.integrations.verl.v09.replica import FastReplica

        after_import("verl.trainer.ppo.v1.trainer_base")(_log_our_metrics)
        return FastReplica

    if hasattr(module, "RolloutReplicaRegistry"):
        module.RolloutReplicaRegistry.register(ROLLOUT_NAME, load_replica)


@after_import("verl.utils.config")
def _check_config_before_ray_starts(module: Any) -> None:
    verls_check = getattr(module, "validate_config", None)
    if verls_check is None:
        return

    @functools.wraps(verls_check)
    def validate_config(config: Any, *args: Any, **kwargs: Any) -> Any:
        _prepare(config)
        return verls_check(config, *args, **kwargs)

    module.validate_config = validate_config


@after_import("verl.trainer.main_ppo")
def _check_config_of_other_entry_points(module: Any) -> None:
    """The fully asynchronous trainer never validates its config, and the one-step-off one only after Ray starts."""
    verls_run = getattr(module, "run_ppo", None)
    if verls_run is None:
        return

    @functools.wraps(verls_run)
    def run_ppo(config: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(config is prepared for prepared in _last_prepared):
            _prepare(config)
        return verls_run(config, *args, **kwargs)

    module.run_ppo = run_ppo


def _prepare(config: Any) -> None:
    from omegaconf import OmegaConf

    from verl_sglang_fast.integrations.verl.v09.stock_fallback import hand_over

    if OmegaConf.select(config, "actor_rollout_ref.rollout.name") == ROLLOUT_NAME:
        from verl_sglang_fast.integrations.verl.v09.checks import check_config

        check_config(config)
        if config.actor_rollout_ref.model.trust_remote_code:
            variables = "ray_kwargs.ray_init.runtime_env.env_vars"
            OmegaConf.update(config, f"{variables}.{_TRUSTS_CODE}", "1", force_add=True)
    hand_over(config)
    _last_prepared[:] = [config]


@after_import("verl.workers.engine_workers")
def _finish_megatrons_param_gather(module: Any) -> None:
    """In the worker and not the rollout, since a trainer that feeds a checkpoint engine may have no rollout."""
    worker_class: Any = getattr(module, "ActorRolloutRefWorker", None)
    if worker_class is None:
        return
    verls_init = worker_class.init_model

    @functools.wraps(verls_init)
    def init_model(worker: Any, *args: Any, **kwargs: Any) -> Any:
        from verl_sglang_fast.integrations.verl.v09.stock_fallback import was_asked_of_us

        result = verls_init(worker, *args, **kwargs)
        config = worker.config
        if worker.actor is not None and config.actor.strategy == "megatron" and was_asked_of_us(config.rollout):
            from verl_sglang_fast.integrations.megatron.param_gather import gather_when_training_ends

            gather_when_training_ends(worker.actor.engine)
        return result

    worker_class.init_model = init_model


@after_import("verl.workers.rollout.llm_server")
def _send_video_as_sglang_takes_it(module: Any) -> None:
    """Under any other name, verl would send raw frames."""
    client: Any = getattr(module, "LLMServerClient", None)
    if client is None:
        return
    verls_generate = client.generate

    @functools.wraps(verls_generate)
    async def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.actor_rollout_ref.rollout.name == ROLLOUT_NAME:
            kwargs["video_data"] = kwargs.get("mm_processor_output")
        return await verls_generate(self, *args, **kwargs)

    client.generate = generate


@after_import("verl.experimental.teacher_loop.teacher_manager")
def _ask_teachers_what_sglang_takes(module: Any) -> None:
    """verl adds an argument of vLLM's to each request, on which SGLang 0.5.12 raises."""
    verls_parameters = getattr(module, "_get_teacher_sampling_params", None)
    if verls_parameters is None:
        return

    @functools.wraps(verls_parameters)
    def parameters(teacher: Any, *args: Any, **kwargs: Any) -> Any:
        from verl_sglang_fast.integrations.verl.v09.stock_fallback import was_asked_of_us

        asked = verls_parameters(teacher, *args, **kwargs)
        if was_asked_of_us(teacher.inference):
            asked.pop("detokenize", None)
        return asked

    module._get_teacher_sampling_params = parameters


@after_import("hydra._internal.hydra")
def _explain_removed_settings(module: Any) -> None:
    """Hydra would stop at the first setting that verl has removed, and advise adding it back with a "+"."""
    hydras_compose = module.Hydra.compose_config

    @functools.wraps(hydras_compose)
    def compose_config(hydra: Any, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any) -> Any:
        try:
            return hydras_compose(hydra, config_name, overrides, *args, **kwargs)
        except Exception:
            if not any(override.endswith(f"rollout.name={ROLLOUT_NAME}") for override in overrides):
                raise
        from verl_sglang_fast.integrations.verl.v09.checks import check_config
        from verl_sglang_fast.integrations.verl.v09.stale import CommandLine

        line = CommandLine(config_name, overrides)
        check_config(hydras_compose(hydra, config_name, line.without_removed(), *args, **kwargs), line)
        return hydras_compose(hydra, config_name, overrides, *args, **kwargs)

    module.Hydra.compose_config = compose_config


@after_import("hydra._internal.hydra")
def _hand_over_plain_generation(module: Any) -> None:
    """That entry point calls none of verl's functions between Hydra and Ray."""
    hydras_run = module.run_job

    @functools.wraps(hydras_run)
    def run_job(*args: Any, config: Any, **kwargs: Any) -> Any:
        if config.hydra.job.name == "main_generation_server":
            from verl_sglang_fast.integrations.verl.v09.stock_fallback import fall_back_for_generation

            fall_back_for_generation(config)
        return hydras_run(*args, config=config, **kwargs)

    module.run_job = run_job


def _use_the_models_own_tokenizer() -> None:
    """Moonlight has DeepSeek-V3's model type and a tokenizer of its own, which three things here would break."""

    @after_import("transformers.models.auto.tokenization_auto")
    def _run_its_code(module: Any) -> None:
        getattr(module, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", set()).discard("deepseek_v3")

    @after_import("transformers.models.gpt2.tokenization_gpt2")
    def _restore_what_it_imports(module: Any) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        vars(module).setdefault("bytes_to_unicode", bytes_to_unicode)

    @after_import("verl.utils.tokenizer.continuous_token_wiring")
    def _join_turns_without_deepseeks_tokens(module: Any) -> None:
        verls_create = module.create_continuous_token_builder

        @functools.wraps(verls_create)
        def create(tokenizer: Any, **kwargs: Any) -> Any:
            if kwargs.get("hf_model_type") == "deepseek_v3":
                token = module.DeepSeekContinuousTokenBuilder._EOS_TOKEN
                if tokenizer.convert_tokens_to_ids(token) in (None, tokenizer.unk_token_id):
                    kwargs.setdefault("model_family", "default")
            return verls_create(tokenizer, **kwargs)

        module.create_continuous_token_builder = create


# Ray's workers load the tokenizer before they see the config, so the driver tells them through their environment.
if os.environ.get(_TRUSTS_CODE):
    _use_the_models_own_tokenizer()


@functools.cache
def _log_our_metrics(module: Any) -> None:
    """verl drops what a colocated sync returns, but logs whatever this method gives it."""
    verls_metrics = module.PPOTrainer._consume_sync_metrics

    @functools.wraps(verls_metrics)
    def consume_sync_metrics(trainer: Any) -> dict[str, Any]:
        from verl_sglang_fast.integrations.verl.v09.replica import step_metrics

        # Where a job has both kinds, only the standalone replicas get a sync at every step.
        manager = getattr(trainer, "standalone_checkpoint_manager", trainer.checkpoint_manager)
        return {**verls_metrics(trainer), **step_metrics(manager.replicas)}

    module.PPOTrainer._consume_sync_metrics = consume_sync_metrics


def save_what_is_trained(engine: Any) -> None:
    """Make one Megatron engine save whole checkpoints of a DeepSeek-V3 that was published in FP8 or with MTP.

    Megatron-Bridge writes a file only once it has every tensor of the published file of that name. The trainer has
    no FP8 scales and, unless asked, no MTP layer, so it would write almost nothing, with only a warning.
    """
    config = engine.model_config.hf_config
    if config.model_type != "deepseek_v3" or getattr(engine, "vanilla_bridge", True):
        return
    layers = config.num_hidden_layers + (getattr(config, "num_nextn_predict_layers", 0) or 0)

    def is_trained(name: str) -> bool:
        in_layer = name.startswith("model.layers.")
        return not name.endswith("_scale_inv") and not (in_layer and int(name.split(".")[2]) >= layers)

    source = engine.bridge.hf_pretrained.state.source
    if expected := getattr(source, "_ignore_source_key_prefixes", None):
        source._ignore_source_key_prefixes = lambda *args: {n: f for n, f in expected(*args).items() if is_trained(n)}
    vars(config).pop("quantization_config", None)  # this config is saved beside the widened weights


def export_without_reload(module: Any, engine: Any, readable: Callable[[], AbstractContextManager[object]]) -> None:
    """Make one Megatron engine that has no LoRA export its parameters from wherever they are, without padding.

    verl would reload offloaded parameters to the GPU, beside the engine's, and afterwards copy them back unchanged.
    Here they never leave the host, so verl finds nothing to offload.
    """
    from unittest import mock

    verls_export = functools.partial(type(engine).get_per_tensor_param, engine)
    vocabulary = engine.model_config.hf_config.get_text_config().vocab_size

    if not engine.vanilla_bridge:
        # Before its first tensor, each export would search all parameters for adapters while the engine waits.
        engine.bridge.export_hf_weights = functools.partial(
            engine.bridge.export_hf_weights, merge_adapter_weights=False
        )

    def unpadded(weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        with readable():
            for name, tensor in weights:
                padded = name.endswith(("embed_tokens.weight", "lm_head.weight")) and len(tensor) > vocabulary
                yield name, tensor[:vocabulary] if padded else tensor  # SGLang's loader asserts on extra rows

    def get_per_tensor_param(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        with mock.patch.object(module, "load_megatron_model_to_gpu", lambda *args, **kwargs: None):
            weights, peft_config = verls_export(*args, **kwargs)
        if kwargs.get("base_sync_done"):
            return unpadded(weights), peft_config
        # For a checkpoint engine, whose libraries may not take host memory that poses as the GPU's.
        return ((name, tensor.clone()) for name, tensor in unpadded(weights)), peft_config

    engine.get_per_tensor_param = get_per_tensor_param
