"""Imported once by the fork server, so that each test's processes start at once."""

import megatron.bridge  # noqa: F401
import sglang.srt.model_executor.model_runner
import sglang.srt.models.registry  # noqa: F401
import verl.workers.engine.fsdp.transformer_impl
import verl.workers.engine.megatron.transformer_impl  # noqa: F401

from verl_sglang_fast.glue.sglang import seams

seams.BEFORE_SLEEP.get()
