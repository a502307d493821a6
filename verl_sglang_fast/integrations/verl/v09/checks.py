"""Everything that can be found wrong with a job before Ray starts, all at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.integrations.verl.config import ROLLOUT, check_sleep, engine_kwargs, option_faults
from verl_sglang_fast.integrations.verl.division import indivisible
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.integrations.verl.v09.nodes import check_nodes_when_ray_starts
from verl_sglang_fast.integrations.verl.v09.stale import CommandLine, stale_settings
from verl_sglang_fast.integrations.verl.v09.stock_fallback import why_stock_fallback
from verl_sglang_fast.log import logger
from verl_sglang_fast.model_folder import read_config
from verl_sglang_fast.options import PREFIX, Options
from verl_sglang_fast.versions import check_versions

_PERMUTING = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "aiter")


def check_config(job: Any, line: CommandLine | None = None) -> None:
    """Runs on the driver, where the model's folder need not be."""
    check_versions()
    launching = line is None and HydraConfig.initialized()
    if launching:
        line = CommandLine(HydraConfig.get().job.config_name, list(HydraConfig.get().overrides.task))
    fields: Mapping[str, Any] = {}
    with suppress(ConfigError):
        fields = read_config(Path(str(job.actor_rollout_ref.model.path)).expanduser())
    for warning in review(job, line or CommandLine(), fields):
        logger.warning("sglang_fast: %s", warning)
    if launching:
        check_nodes_when_ray_starts(job.trainer.nnodes)


def review(job: Any, line: CommandLine, fields: Mapping[str, Any]) -> list[str]:
    """Raise if the job cannot run. Otherwise return what it will ignore. `fields` are the model's config.json."""
    stale = list(stale_settings(job, line))
    faults, undivided = list(_faults(job, fields)), indivisible(job, fields)
    fatal = faults or undivided or any(setting.fatal for setting in stale)
    if undivided and (meant := {key: value for setting in stale for key, value in setting.meant.items()}):
        undivided = indivisible(Setup.of(job).changed(meant).job, fields)  # not a second message for the same cause
    found = [*(setting.message for setting in stale), *faults, *undivided]
    if fatal:
        raise ConfigError.listing(found)
    return found


def _faults(job: Any, fields: Mapping[str, Any]) -> Iterator[str]:
    rollout = job.actor_rollout_ref.rollout
    yield from option_faults(rollout)
    with suppress(ConfigError):  # bad options, which have just been named
        yield from _choices_ruled_out(job)
    engine = engine_kwargs(rollout)
    if engine.get("enable_eplb"):
        yield (
            "SGLang's expert rebalancing moves experts while it runs, after which no sync puts them right. "
            f"Remove {ROLLOUT}.engine_kwargs.sglang.enable_eplb."
        )
    if (
        engine.get("quantization")
        and not rollout.get("quantization")
        and fields
        and "quantization_config" not in fields
    ):
        yield (
            f"With {ROLLOUT}.engine_kwargs.sglang.quantization, SGLang quantises its weights once, after the first "
            f"load, so any sync would leave it wrong. Set {ROLLOUT}.quantization=fp8 instead."
        )
    if engine.get("moe_runner_backend") in _PERMUTING:
        yield (
            f"The MoE back end {engine['moe_runner_backend']} rearranges its weights once, after the first load, so "
            f"any sync would leave it wrong. Set {ROLLOUT}.engine_kwargs.sglang.moe_runner_backend=triton."
        )
    if rollout.pipeline_model_parallel_size != 1:  # verl's own check knows only its own names
        yield f"verl cannot run SGLang as a pipeline. Set {ROLLOUT}.pipeline_model_parallel_size=1."


def _choices_ruled_out(job: Any) -> Iterator[str]:
    setup = Setup.of(job)
    handed_over, path = why_stock_fallback(setup.rollout), Options.from_custom(setup.rollout.get("custom")).path
    reasons = {"direct": handed_over or setup.why_stream, "stream": handed_over}
    if reason := reasons.get(path):
        yield f"{PREFIX}.path={path} cannot be used, because {reason}. Set path=auto."
    try:
        check_sleep(setup.rollout, handed_over or setup.why_not_drop)
    except ConfigError as error:
        yield str(error)
