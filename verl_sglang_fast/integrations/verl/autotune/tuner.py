"""The budget of a verl job, and the overrides with which one that does not fit would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import OmegaConf

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.integrations.verl.autotune.sizing import gpus_of, job_of
from verl_sglang_fast.integrations.verl.autotune.trainer_memory import ROLES, Role
from verl_sglang_fast.integrations.verl.config import ROLLOUT, users_fraction
from verl_sglang_fast.integrations.verl.division import indivisible
from verl_sglang_fast.integrations.verl.spec import Setup
from verl_sglang_fast.memory.budget import Budget, decide
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot
from verl_sglang_fast.memory.remedies import smallest_change
from verl_sglang_fast.options import PREFIX

Change = dict[str, Any]
_TP, _EP = f"{ROLLOUT}.tensor_model_parallel_size", f"{ROLES['actor']}.megatron.expert_model_parallel_size"
_MOST_NODE_DOUBLINGS = 5


@dataclass
class Tuner:
    setup: Setup
    snapshots: Sequence[GpuSnapshot]
    fields: Mapping[str, Any]
    """The model's config.json."""
    measure: Callable[[dict[str, Any]], EngineFootprint]
    """Takes SGLang's arguments."""
    _footprints: dict[int, EngineFootprint] = field(default_factory=dict)

    def budget(self, change: Change | None = None) -> Budget:
        setup = self.setup.changed(change) if change else self.setup
        arguments = setup.server_arguments(self.fields)
        if setup.engine_size not in self._footprints:
            self._footprints[setup.engine_size] = self.measure(arguments)
        footprint = self._footprints[setup.engine_size]
        gpus = gpus_of(self.setup, self.snapshots, footprint)
        if change:
            # What was measured beside the models stays as it was, whatever becomes of them.
            changed = gpus_of(setup, self._snapshots_for(setup), footprint)
            gpus = tuple(replace(gpu, occupied=gpus[n % len(gpus)].occupied) for n, gpu in enumerate(changed))
        hosts = {snapshot.host: snapshot.host_memory for snapshot in self.snapshots if snapshot.host_memory}
        return decide(replace(job_of(setup, gpus, footprint, arguments), hosts=hosts))

    def remedy(self) -> list[str] | None:
        """Hydra overrides, or None if no change that we know of is enough."""
        job = self.setup.job
        if job is None:
            return None
        changes = smallest_change(list(self._changes(job)), lambda some: self._fits(_merged(some)))
        if changes is None:
            return None
        absent = object()
        return [
            f"{'+' * (OmegaConf.select(job, key, default=absent) is absent)}{key}={'null' if value is None else value}"
            for key, value in _merged(changes).items()
        ]

    def _fits(self, change: Change) -> bool:
        try:
            return not indivisible(self.setup.changed(change).job, self.fields) and not self.budget(change).shortfall
        except ConfigError:  # SGLang cannot split the model that way
            return False

    def _snapshots_for(self, setup: Setup) -> list[GpuSnapshot]:
        old: Any = self.setup.job
        new: Any = setup.job
        fewer = OmegaConf.select(new, _EP, default=1) // OmegaConf.select(old, _EP, default=1)
        more = new.trainer.nnodes // old.trainer.nnodes
        sharded = more if old.actor_rollout_ref.actor.strategy != "megatron" else 1
        return more * [
            replace(
                snapshot,
                shares={
                    role: replace(share, dense=share.dense // sharded, expert=share.expert // fewer // sharded)
                    for role, share in snapshot.shares.items()
                },
            )
            for snapshot in self.snapshots
        ]

    def _changes(self, job: Any) -> Iterator[Change]:
        """From cheap to dear. Those that a job has made already change nothing, and so are never proposed."""
        if users_fraction(self.setup.rollout) is not None:
            explicit = f"{ROLLOUT}.engine_kwargs.sglang.mem_fraction_static"
            if OmegaConf.select(job, explicit) is not None:
                yield {explicit: None}
            yield {f"{ROLLOUT}.gpu_memory_utilization": "auto"}
        yield {f"{PREFIX}.bucket_mb": "auto"}
        yield {f"{PREFIX}.sleep": "auto"}
        yield {f"{ROLLOUT}.free_cache_engine": True}

        roles = [Role(name, job, len(self.snapshots)) for name in ROLES if name in self.snapshots[0].shares]
        trained = [role for role in roles if role.name != "ref"]
        for flag, some in (("optimizer_offload", trained), ("param_offload", roles)):
            for role in some:
                yield {f"{ROLES[role.name]}.{role.engine_key}.{flag}": True}
        for role in trained:
            if role.engine_key == "megatron":
                recompute = f"{ROLES[role.name]}.megatron.override_transformer_config.recompute"
                yield {
                    f"{recompute}_granularity": "full",
                    f"{recompute}_method": "uniform",
                    f"{recompute}_num_layers": 1,
                }
        longest = self.setup.rollout.prompt_length + self.setup.rollout.response_length
        passes = [f"{ROLES[role.name]}.{'log_prob' if role.name == 'ref' else 'ppo'}" for role in roles]
        for name in (*passes, f"{ROLLOUT}.log_prob"):
            yield {f"{name}_micro_batch_size_per_gpu": 1}
            if OmegaConf.select(job, f"{name}_max_token_len_per_gpu") > longest:
                yield {f"{name}_max_token_len_per_gpu": longest}
        yield from self._larger_layouts(job)

    def _larger_layouts(self, job: Any) -> Iterator[Change]:
        """Larger engines and more expert groups on these nodes, and then on twice as many."""
        layout: Change = {}
        for doublings in range(_MOST_NODE_DOUBLINGS + 1):
            if doublings:
                layout["trainer.nnodes"] = job.trainer.nnodes << doublings
                yield {"trainer.nnodes": layout["trainer.nnodes"]}
            for key in (_TP, _EP):
                while size := layout.get(key) or OmegaConf.select(job, key):
                    change = {key: 2 * size}
                    if key == _TP and self.setup.rollout.expert_parallel_size > 1:  # verl ties it to the engine's size
                        change[f"{ROLLOUT}.expert_parallel_size"] = 2 * size * self.setup.rollout.data_parallel_size
                    if indivisible(self.setup.changed({**layout, **change}).job, self.fields):
                        break
                    layout.update(change)
                    yield change


def _merged(changes: list[Change]) -> Change:
    return {key: value for change in changes for key, value in change.items()}
