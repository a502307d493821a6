"""Every change that this package makes to SGLang 0.4.6.post5 and 0.4.8.post1, beside those in `scheduler`.

These releases have no registry of hooks. The patches act in the schedulers that verl starts under our rollout's name.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager

from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.torch_memory_saver_adapter import TorchMemorySaverAdapter
from torch import Tensor

from verl_sglang_fast.glue.seam import replaced
from verl_sglang_fast.glue.sglang import scheduler as our_scheduler
from verl_sglang_fast.glue.sglang.arguments import LOADER
from verl_sglang_fast.glue.sglang.start import build_and_note_start, randomise_only_parameters
from verl_sglang_fast.glue.sglang.v04 import seams
from verl_sglang_fast.glue.sglang.v04.features import HAS_FUSION_SWITCH, HAS_LOADER_HOOK
from verl_sglang_fast.layout.manifest import Weights
from verl_sglang_fast.receiver.receiver import Receiver
from verl_sglang_fast.receiver.sleep import SleepBackup


def in_new_schedulers(sleep: str) -> AbstractContextManager[object]:
    """Within the block, the scheduler processes that an engine spawns apply these patches before they start."""
    return seams.START_SCHEDULER.replaced(functools.partial(_run_scheduler, sleep))


def _run_scheduler(sleep: str, *args: object) -> None:
    if not HAS_LOADER_HOOK:
        _supply_loader_hook()
    mend_deepseek()
    seams.BUILD_MODEL.wrap(build_and_note_start)
    seams.RANDOMISE.wrap(randomise_only_parameters)
    seams.BEFORE_SLEEP.wrap(our_scheduler.save_before_sleep)
    seams.AFTER_WAKING.wrap(our_scheduler.restore_after_waking)
    if sleep == "keep":
        _keep_weights_awake()
    _attach_receiver(saves_weights=sleep == "backup")
    seams.RUN_SCHEDULER.get()(*args)


def _supply_loader_hook() -> None:
    sglangs_update = ModelRunner.update_weights_from_tensor

    def update_weights_from_tensor(
        runner: ModelRunner, named_tensors: list[tuple[str, object]], load_format: str | None = None
    ) -> tuple[bool, str]:
        if load_format != LOADER:
            return sglangs_update(runner, named_tensors, load_format)
        our_scheduler.load(runner.model, named_tensors)
        return True, "Success"

    ModelRunner.update_weights_from_tensor = update_weights_from_tensor


def _keep_weights_awake() -> None:
    """Sleep frees only what was allocated through the memory saver, and 0.4.6 cannot free a part of that."""
    sglangs_load = ModelRunner.load_model

    def load_model(runner: ModelRunner) -> None:
        with replaced(runner, "memory_saver_adapter", TorchMemorySaverAdapter.create(enable=False)):
            sglangs_load(runner)

    ModelRunner.load_model = load_model


def _attach_receiver(saves_weights: bool) -> None:
    """These releases have no host backup, and keep the KV cache in the weights' pool, where it must not be saved."""
    sglangs_initialize = ModelRunner.initialize

    def initialize(runner: ModelRunner, *args: object) -> None:
        sglangs_initialize(runner, *args)
        if type(runner.model).__name__ == "Qwen3MoeForCausalLM":
            # Its first real load binds a list of aliases of the experts, which would rule out `direct`.
            runner.model.load_weights([])
        cache = [runner.req_to_token_pool.req_to_token]
        for name in ("k_buffer", "v_buffer", "kv_buffer", "label_buffer"):
            cache += getattr(runner.token_to_kv_pool, name, [])
        sleep_backup = functools.partial(SleepBackup, never_saved=cache, may_drop=not saves_weights)
        our_scheduler.attach(runner.model, Receiver(runner.model, sleep_backup))

    ModelRunner.initialize = initialize


@functools.cache
def mend_deepseek() -> None:
    """Three faults of 0.4.6's DeepSeek model, which 0.4.8's does not have."""
    if HAS_FUSION_SWITCH:
        return
    from sglang.srt.models.deepseek_v2 import DeepseekV2ForCausalLM

    sglangs_load = DeepseekV2ForCausalLM.load_weights
    sglangs_derive = DeepseekV2ForCausalLM.post_load_weights

    def determine_n_share_experts_fusion(model: DeepseekV2ForCausalLM, *args: object) -> None:
        """With 256 experts on Hopper it would turn fusion on, and then clone the shared expert at each update."""
        model.n_share_experts_fusion = 0

    def load_weights(model: DeepseekV2ForCausalLM, weights: Weights, *args: object, **kwargs: object) -> None:
        sglangs_load(model, _query_after_key(weights), *args, **kwargs)

    def post_load_weights(model: DeepseekV2ForCausalLM, *args: object, **kwargs: object) -> None:
        """It would bind new tensors, while the CUDA graphs go on reading the old ones.

        See https://github.com/sgl-project/sglang/pull/6265
        """
        bound = []
        for module in model.modules():
            for name in ("w_kc", "w_vc"):
                tensor = vars(module).get(name)
                if tensor is not None:
                    bound.append((module, name, tensor))
        sglangs_derive(model, *args, **kwargs)
        for module, name, tensor in bound:
            tensor.copy_(getattr(module, name))
            setattr(module, name, tensor)

    DeepseekV2ForCausalLM.determine_n_share_experts_fusion = determine_n_share_experts_fusion
    DeepseekV2ForCausalLM.load_weights = load_weights
    DeepseekV2ForCausalLM.post_load_weights = post_load_weights


def _query_after_key(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """The loader joins `q_a_proj` and `kv_a_proj_with_mqa` only in the opposite order to Megatron's."""
    waiting: dict[str, tuple[str, Tensor]] = {}
    passed: set[str] = set()
    for name, tensor in weights:
        partner = name.replace("q_a_proj", "kv_a_proj_with_mqa")
        if partner != name and partner not in passed:
            waiting[partner] = name, tensor
            continue
        passed.add(name)
        yield name, tensor
        if name in waiting:
            yield waiting.pop(name)
    yield from waiting.values()
