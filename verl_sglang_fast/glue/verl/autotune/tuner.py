"""The budget of a verl job, and the overrides with which one that does not fit would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import ceil, lcm
from typing import Any

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.seam import FP8
from verl_sglang_fast.glue.verl.autotune.peers import expected_peers
from verl_sglang_fast.glue.verl.autotune.sizing import gpus_of, job_of
from verl_sglang_fast.glue.verl.division import indivisible, model_numbers
from verl_sglang_fast.glue.verl.fp8_layout import cut_blocks
from verl_sglang_fast.glue.verl.names import RECOMPUTES_UNDER_FSDP, ROLLOUT
from verl_sglang_fast.glue.verl.server_arguments import server_arguments
from verl_sglang_fast.glue.verl.spec import NO_ENGINE, ROLES, JobSpec, Origin, RolloutSpec, TrainerSpec
from verl_sglang_fast.glue.verl.stack import is_available
from verl_sglang_fast.memory.budget import Budget, decide, fits
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot, ParameterCounts
from verl_sglang_fast.memory.job import Job
from verl_sglang_fast.memory.remedies import smallest_change
from verl_sglang_fast.options import PREFIX

Change = dict[str, object]
"""Hydra's keys, and their new values."""
Measure = Callable[[dict[str, Any]], EngineFootprint]
"""Takes SGLang's arguments."""

_TP = f"{ROLLOUT}.tensor_model_parallel_size"
_EP = f"{ROLES['actor']}.megatron.expert_model_parallel_size"
_TRAINERS_TP = f"{ROLES['actor']}.megatron.tensor_model_parallel_size"
_MOST_NODE_DOUBLINGS = 5
_MOST_TENSOR_SHARDS = 8
"""A trainer's must share a node."""
_OPTIMIZER = f"{ROLES['actor']}.optim.override_optimizer_config"
"""verl 0.5 has no such section, and would ignore one."""
_OPTIMIZER_ON_THE_CPU: Change = {
    f"{_OPTIMIZER}.{name}": value
    for name, value in (
        ("optimizer_cpu_offload", True),
        ("optimizer_offload_fraction", 1),
        ("use_precision_aware_optimizer", True),
    )
}
_NOT_IN_FP8 = ("llama", "mistral", "sarvam_mla", "nemotron-nas", "nemotron_h")
"""docs/models.md says why."""


@dataclass
class Tuner:
    spec: JobSpec
    snapshots: Sequence[GpuSnapshot]
    fields: Mapping[str, Any]
    """The model's config.json."""
    measure: Measure
    host_limit: int | None = None
    _footprints: dict[tuple[object, ...], EngineFootprint] = field(default_factory=dict)
    _verdicts: dict[frozenset[tuple[str, object]], bool] = field(default_factory=dict)

    def budget(self, changed: JobSpec | None = None) -> Budget:
        return decide(self._job(changed or self.spec))

    def _job(self, spec: JobSpec) -> Job:
        """Of our `spec`, or of a changed one."""
        rollout = spec.rollout
        arguments = server_arguments(spec, self.fields)
        kind = rollout.engine_size, rollout.attention_groups, rollout.ep, rollout.quantization
        if kind not in self._footprints:
            self._footprints[kind] = self.measure(arguments)
        footprint = self._footprints[kind]
        ranks = len(self.snapshots)
        gpus = gpus_of(self.spec, ranks, self.snapshots, footprint)
        if spec is not self.spec:
            # What was measured beside the models stays as it was, whatever becomes of them.
            ranks, snapshots = self._cluster_for(spec)
            changed = gpus_of(spec, ranks, snapshots, footprint)
            gpus = tuple(replace(gpu, occupied=gpus[n % len(gpus)].occupied) for n, gpu in enumerate(changed))
        hosts = {snapshot.host: snapshot.host_memory for snapshot in self.snapshots if snapshot.host_memory}
        peers = expected_peers(spec, ranks, self.snapshots)
        return replace(
            job_of(spec, ranks, gpus, footprint, arguments), hosts=hosts, host_limit=self.host_limit, peers=peers
        )

    def remedy(self) -> list[str] | None:
        """Hydra overrides, or None if no change that we know of is enough."""
        origin = self.spec.origin
        trainer = self.spec.trainer
        if origin is None or trainer is None:
            return None
        found = None
        if self.host_limit is not None and fits(replace(self._job(self.spec), host_limit=None)):
            nodes: list[Change] = [
                {"trainer.nnodes": trainer.nodes << number} for number in range(1, _MOST_NODE_DOUBLINGS + 1)
            ]
            found = self._search([{f"{PREFIX}.offload": "auto"}, *nodes])
        found = found or self._remedy_for_the_gpus(trainer)
        return None if found is None else as_overrides(found, origin)

    def _remedy_for_the_gpus(self, trainer: TrainerSpec) -> list[Change] | None:
        assert self.spec.origin is not None
        actor = trainer.actor
        sizes = {} if self.spec.mode == NO_ENGINE else {_TP: self.spec.rollout.tp}
        if actor.is_megatron and model_numbers(self.fields)["experts"]:
            sizes[_EP] = actor.ep
        if actor.is_megatron:
            sizes[_TRAINERS_TP] = actor.tp
        layouts = self._larger_layouts(sizes, trainer.ranks, [])
        cheap = [*self._changes(trainer), *layouts]
        if actor.is_megatron and actor.optimizer.host_fraction < 1 and self.spec.origin.has(_OPTIMIZER):
            cheap.append(_OPTIMIZER_ON_THE_CPU)

        found = self._search([*cheap, *self._fp8(layouts)])
        for doublings in range(1, _MOST_NODE_DOUBLINGS + 1):  # in bf16, which allows larger engines than FP8
            if found is not None:
                break
            nodes: Change = {"trainer.nnodes": trainer.nodes << doublings}
            more = [nodes, *self._larger_layouts(sizes, trainer.ranks << doublings, [*layouts, nodes])]
            layouts += more
            cheap += more
            if self._fits(cheap):
                found = self._search(cheap)
        return found

    def _search(self, changes: list[Change]) -> list[Change] | None:
        assert self.spec.origin is not None
        return smallest_change(list(filter(self.spec.origin.not_yet, changes)), self._fits)

    def _changed(self, changes: list[Change]) -> JobSpec:
        assert self.spec.origin is not None
        return self.spec.origin.changed(_merged(changes))

    def _fits(self, changes: list[Change]) -> bool:
        key = frozenset(_merged(changes).items())
        if key not in self._verdicts:
            spec = self._changed(changes)
            try:
                self._verdicts[key] = is_valid(spec, self.fields) and fits(self._job(spec))
            except ConfigError:  # SGLang cannot split the model that way
                self._verdicts[key] = False
        return self._verdicts[key]

    def _cluster_for(self, spec: JobSpec) -> tuple[int, list[GpuSnapshot]]:
        """The changed job's number of ranks, and enough of its GPUs to fill whole replicas. Added nodes are alike."""
        old = self.spec.trainer
        new = spec.trainer
        assert old is not None and new is not None
        more_nodes = dense_shards = expert_shards = new.nodes // old.nodes
        if old.actor.is_megatron:
            dense_shards = new.actor.tp // old.actor.tp
            expert_shards = new.actor.ep * new.actor.etp // (old.actor.ep * old.actor.etp)

        @cache
        def divided(counts: ParameterCounts) -> ParameterCounts:
            return replace(counts, dense=counts.dense // dense_shards, expert=counts.expert // expert_shards)

        snapshots = []
        for snapshot in self.snapshots:
            parameters = {role: divided(counts) for role, counts in snapshot.parameters.items()}
            snapshots.append(replace(snapshot, parameters=parameters))
        ranks = len(snapshots)
        for number in range(ranks, lcm(ranks, spec.rollout.engine_size)):
            twin = snapshots[number - ranks]
            snapshots.append(replace(twin, host=f"{twin.host}+"))
        return ranks * more_nodes, snapshots

    def _changes(self, trainer: TrainerSpec) -> Iterator[Change]:
        """From cheap to dear."""
        rollout = self.spec.rollout
        yield from own_fraction_removed(rollout)
        yield {f"{PREFIX}.bucket_mb": "auto"}
        yield {f"{PREFIX}.sleep": "auto"}
        yield {f"{ROLLOUT}.free_cache_engine": True}

        models = [model for role, model in trainer.models.items() if role in self.snapshots[0].parameters]
        trained = [model for model in models if model.role != "ref"]
        for model in trained:
            yield {f"{ROLES[model.role]}.{model.section}.optimizer_offload": True}
        for model in models:
            yield {f"{ROLES[model.role]}.{model.section}.param_offload": True}
        for model in trained:
            if model.is_megatron:
                prefix = f"{ROLES[model.role]}.megatron.override_transformer_config.recompute"
                yield {f"{prefix}_granularity": "full", f"{prefix}_method": "uniform", f"{prefix}_num_layers": 1}
            elif not model.recomputes:
                yield {RECOMPUTES_UNDER_FSDP: True}

        for prefix, (model, batch) in trainer.micro_batches.items():
            least = ceil(rollout.sequence_length / model.sequence_split)
            if not batch.dynamic:
                yield {f"{prefix}_micro_batch_size_per_gpu": 1}
            elif (batch.max_tokens or 0) > least:
                yield {f"{prefix}_max_token_len_per_gpu": least}
        if not self.fields.get("vision_config"):  # verl has the kernel only for some of those
            yield {"actor_rollout_ref.model.use_fused_kernels": True}

    def _larger_layouts(self, sizes: dict[str, int], ranks: int, taken: list[Change]) -> list[Change]:
        """Larger engines, more expert groups and more tensor shards, as far as these GPUs allow. It updates `sizes`."""
        rollout = self.spec.rollout
        found: list[Change] = []
        for key in sizes:
            while 2 * sizes[key] <= ranks:
                change: Change = {key: 2 * sizes[key]}
                if key == _TRAINERS_TP and 2 * sizes[key] > _MOST_TENSOR_SHARDS:
                    break
                if key == _TP and rollout.ep > 1:  # verl ties it to the engine's size
                    change[f"{ROLLOUT}.expert_parallel_size"] = 2 * sizes[key] * rollout.dp
                if not is_valid(self._changed([*taken, *found, change]), self.fields):
                    break
                sizes[key] *= 2
                found.append(change)
        return found

    def _fp8(self, taken: list[Change]) -> list[Change]:
        """With the largest engine whose shards are whole blocks, if there is one."""
        spec = self._changed(taken)
        if spec.rollout.quantization or self.spec.mode == NO_ENGINE or not may_take_fp8(self.fields):
            return []
        tp = spec.rollout.tp
        while tp >= self.spec.rollout.tp:
            for ep in (1, tp * spec.rollout.dp):
                in_fp8 = replace(spec.rollout, quantization="fp8", tp=tp, ep=ep)
                if is_valid(replace(spec, rollout=in_fp8), self.fields):
                    return [{f"{ROLLOUT}.quantization": "fp8", _TP: tp, f"{ROLLOUT}.expert_parallel_size": ep}]
            tp //= 2
        return []


def is_valid(spec: JobSpec, fields: Mapping[str, Any]) -> bool:
    return not indivisible(spec, fields) and not cut_blocks(spec, fields)


def may_take_fp8(fields: Mapping[str, Any]) -> bool:
    return fields.get("model_type") not in _NOT_IN_FP8 and is_available(FP8)


def own_fraction_removed(rollout: RolloutSpec) -> Iterator[Change]:
    if rollout.fraction is not None:
        if rollout.sglang_arguments.get("mem_fraction_static") is not None:
            yield {f"{ROLLOUT}.engine_kwargs.sglang.mem_fraction_static": None}
        yield {f"{ROLLOUT}.gpu_memory_utilization": "auto"}


def as_overrides(changes: list[Change], origin: Origin) -> list[str]:
    overrides = []
    for key, value in origin.not_yet(_merged(changes)).items():
        override = f"{key}={'null' if value is None else value}"
        overrides.append(override if origin.has(key) else f"+{override}")
    return overrides


def _merged(changes: list[Change]) -> Change:
    merged: Change = {}
    for change in changes:
        merged.update(change)
    return merged
