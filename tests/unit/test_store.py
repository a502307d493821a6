"""The store, on toy tensors and a copy engine that is as late as it may be."""

import random
from types import SimpleNamespace

import pytest
import torch
from harness.late_copies import LateCopies
from hypothesis import given
from hypothesis import strategies as st

from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.memory.job import GIB, GRADIENTS, KEEPING_ORDER, OPTIMIZER, PARAMETERS, Host, OffloadPlan
from verl_sglang_fast.offload import pinned
from verl_sglang_fast.offload.allocation import allocate
from verl_sglang_fast.offload.meter import Meter, Peak
from verl_sglang_fast.offload.mirror import Mirror
from verl_sglang_fast.offload.offloader import Offloader, parts_to_offload
from verl_sglang_fast.offload.packed import PackedTensors
from verl_sglang_fast.offload.store import ModelStore, ModelTensors, OptimizerState, Use, make_room_for
from verl_sglang_fast.transport.rank_group import RankGroup

CPU = torch.device("cpu")
WEIGHTS, FROZEN, STATE = 4096, 1024, 8192
"""Bytes."""


def card(free=80 * GIB):
    """Its attributes are what it reports."""
    memory = SimpleNamespace(free=free, allocated=0, most=0)
    memory.mem_get_info = lambda: (memory.free, 100 * GIB)
    memory.memory_stats_as_nested_dict = lambda: {
        kind: {"all": {"current": memory.allocated, "peak": memory.most}}
        for kind in ("allocated_bytes", "reserved_bytes")
    }
    return memory


class Toy:
    """It checks, in each pass, that its tensors have the values of a twin that never moves."""

    def __init__(self, trains=True):
        self.copies = LateCopies()
        self.weights, self.gradients = torch.rand(WEIGHTS // 4), torch.zeros(WEIGHTS // 4)
        self.frozen, self.state = [torch.rand(16, FROZEN // 64).t()], []
        self.twin = [self.weights.clone(), self.frozen[0].clone(), torch.zeros(STATE // 4)]
        self.mirror = Mirror(self.weights.untyped_storage(), WEIGHTS, self.copies)
        state = PackedTensors(lambda: self.state, CPU, self.copies)
        tensors = ModelTensors([self.mirror], PackedTensors(lambda: self.frozen, CPU, self.copies))
        if trains:
            tensors.gradients = [self.gradients]
            tensors.optimizer = OptimizerState([state], lambda leaves: leaves and state.reserve([STATE]))
        self.store = ModelStore(tensors, CPU)
        self.store.offload_model()
        self.store.offload_optimizer()

    def check(self):
        assert self.store.device_bytes(PARAMETERS) == WEIGHTS + FROZEN
        assert self.weights.equal(self.twin[0]) and self.frozen[0].equal(self.twin[1])
        assert self.frozen[0].stride() == (1, FROZEN // 64)

    def score(self):
        self.store.fetch_model(Use.SCORING, gradients=False)
        self.check()
        self.store.offload_model()

    def train(self, steps=True):
        self.store.fetch_model(Use.TRAINING, gradients=True)
        self.store.fetch_optimizer(Use.TRAINING)
        self.check()
        assert not self.gradients.any()
        self.behind_training = self.copies.pending
        if steps:
            self.store.finish()
            self.state = self.state or [torch.zeros(STATE // 4)]
            for weights, state in ((self.weights, self.state[0]), self.twin[::2]):
                state.add_(weights.repeat(2))
                weights.add_(state[: len(weights)].sin())
        self.store.offload_model()
        self.store.offload_optimizer()

    def write_unannounced(self, use):
        """As a user's code may, such as a moving average in the reference."""
        self.store.fetch_model(use, gradients=False)
        for tensor in (self.weights, self.frozen[0], *self.twin[:2]):
            tensor.data[3] += 1
        self.store.offload_model()

    def write_where_it_lies(self):
        """Under verl's own moves these are plain host tensors between passes."""
        for tensor in (self.frozen[0], self.twin[1], *self.state, *self.twin[2:] * len(self.state)):
            tensor.data.mul_(-0.5)

    def load_checkpoint(self):
        self.store.finish()
        self.store.fetch_model(Use.ANY, gradients=False)
        self.twin = list(map(torch.rand_like, self.twin))
        self.weights.copy_(self.twin[0])
        self.frozen[0].copy_(self.twin[1])
        self.state = [self.twin[2].clone()]
        self.store.offload_model()
        self.store.offload_optimizer()

    def check_at_rest(self):
        weights = self.weights if self.mirror.device_bytes else self.mirror.host.view(torch.float32)
        assert weights.equal(self.twin[0]) and all(state.equal(self.twin[2]) for state in self.state)


def trainer(plan, memory=None):
    toys = {role: Toy(trains=role != "ref") for role in ("actor", "ref", "critic")}
    return toys, Offloader({role: toy.store for role, toy in toys.items()}, plan, Meter(CPU, memory or card()))


def on_device(toys):
    return {part for part in KEEPING_ORDER if toys[part.role].store.device_bytes(part.kind)}


def step(toys, offloader, engine_needs=0):
    offloader.after_sleep()
    for toy in toys.values():
        toy.score()
    toys["critic"].train()
    toys["actor"].train()
    offloader.before_sync(RankGroup(1), 0, engine_needs)
    offloader.after_sync()


@pytest.mark.parametrize("seed", range(60))
def test_any_order_of_passes_under_any_plan_sees_the_right_values(seed):
    draw = random.Random(seed)
    kept = frozenset(part for part in KEEPING_ORDER if draw.random() < 0.3)
    late = frozenset(draw.sample(["actor", "critic"], draw.randrange(3)))
    toys, offloader = trainer(OffloadPlan(kept, draw.random() < 0.7, late))
    toys["actor"].store.waits_for_syncs = draw.random() < 0.5
    passes = [offloader.after_sleep, toys["actor"].store.after_sync, *(toy.score for toy in toys.values())]
    for toy in (toys["actor"], toys["critic"]):
        passes += [toy.train, toy.train, toy.load_checkpoint, lambda toy=toy: toy.train(steps=False)]
    for toy in toys.values():
        passes += [toy.write_where_it_lies, lambda toy=toy: toy.write_unannounced(draw.choice(list(Use)))]
    for _ in range(6):
        for run in draw.choices(passes, k=draw.randrange(8)):
            run()
        offloader.before_sync(RankGroup(1), 0, draw.choice([0, 0, 0, 100 * GIB]))
        assert on_device(toys) <= kept | {("actor", OPTIMIZER)}
        offloader.after_sync()
        assert on_device(toys) <= kept
        for toy in toys.values():
            toy.check_at_rest()


def test_a_pass_while_the_engine_is_awake_leaves_nothing_on_the_device():
    toys, offloader = trainer(OffloadPlan(prefetch=True))
    for _ in range(2):
        toys["actor"].score()
        assert not on_device(toys)
        offloader.after_sleep()
        toys["actor"].score()
        assert on_device(toys) == {("actor", PARAMETERS), ("ref", PARAMETERS)}
        offloader.before_sync(RankGroup(1), 0, 0)


@pytest.mark.parametrize(("prefetch", "fetches"), [(False, 5), (True, 3)])
def test_nothing_unchanged_is_copied(prefetch, fetches):
    toys, offloader = trainer(OffloadPlan(prefetch=prefetch))
    step(toys, offloader)
    LateCopies.log.clear()
    step(toys, offloader)
    fetched, copied_back = fetches * (WEIGHTS + FROZEN) + 2 * STATE, 2 * (WEIGHTS + STATE)
    assert sum(nbytes for _, _, nbytes in LateCopies.log) == fetched + copied_back


def test_transfers_run_behind_the_passes_and_the_sync():
    toys, offloader = trainer(OffloadPlan(prefetch=True, late=frozenset({"actor", "critic"})))
    actor, ref, critic = toys.values()
    step(toys, offloader)
    offloader.after_sleep()
    assert on_device(toys) == {("actor", PARAMETERS)}
    actor.store.fetch_model(Use.SCORING, gradients=False)
    assert ref.copies.pending == WEIGHTS + FROZEN and not critic.copies.pending
    actor.store.offload_model()
    ref.score()
    assert on_device(toys) == {("actor", PARAMETERS), ("critic", PARAMETERS)}
    critic.score()
    critic.train()
    actor.train()
    assert actor.behind_training == critic.copies.pending == STATE
    offloader.before_sync(RankGroup(1), 0, 0)
    assert (actor.copies.pending, critic.copies.pending, offloader.is_leaving) == (STATE, 0, True)
    offloader.after_sync()
    assert not on_device(toys) and not offloader.is_leaving


def test_the_optimizers_state_leaves_first_if_the_sync_turns_out_to_have_no_room_beside_it():
    toys, offloader = trainer(OffloadPlan(late=frozenset({"actor"})))
    toys["actor"].train()
    offloader.before_sync(RankGroup(1), 80 * GIB, 0)
    assert not on_device(toys) and not offloader.is_leaving


@pytest.mark.parametrize("then", ["the sync", "another model's pass", "a model that verl offloads", "an engine"])
def test_parameters_that_stay_for_a_sync_leave_for_whatever_comes_next(then):
    toys, offloader = trainer(OffloadPlan())
    actor = toys["actor"]
    actor.store.waits_for_syncs = True
    actor.train()
    actor.store.after_sync()
    actor.train()
    assert on_device(toys) == {("actor", PARAMETERS)}
    {
        "the sync": actor.store.after_sync,
        "another model's pass": toys["ref"].score,
        "a model that verl offloads": lambda: make_room_for(None),
        "an engine": lambda: offloader.before_sync(RankGroup(1), 0, 0),
    }[then]()
    assert not on_device(toys)
    actor.check_at_rest()


def test_what_is_kept_is_never_copied_and_has_no_host_memory():
    toys, offloader = trainer(OffloadPlan(frozenset(KEEPING_ORDER)))
    LateCopies.log.clear()
    step(toys, offloader)
    assert not LateCopies.log and on_device(toys) == set(KEEPING_ORDER)
    assert [toy.mirror.host for toy in toys.values()] == [None] * 3


def test_an_early_fetch_that_finds_no_room_is_left_to_the_first_pass(monkeypatch):
    def no_room(storage, nbytes):
        raise torch.OutOfMemoryError

    toys, offloader = trainer(OffloadPlan(prefetch=True))
    with monkeypatch.context() as patch:
        patch.setattr("verl_sglang_fast.offload.mirror.allocate", no_room)
        offloader.after_sleep()
    assert not on_device(toys)
    toys["actor"].score()


@pytest.mark.gpu
def test_a_buffer_comes_back_in_one_piece_and_the_allocator_keeps_its_settings():
    configure, storage = torch._C._accelerator_setAllocatorSettings, torch.empty(0, device="cuda").untyped_storage()
    configure("garbage_collection_threshold:0.75,expandable_segments:True")
    try:
        before = torch.cuda.memory._snapshot()["allocator_settings"]
        allocate(storage, GIB)
        after = torch.cuda.memory._snapshot()
    finally:
        configure("expandable_segments:False")
    assert after["allocator_settings"] == before
    assert [each["is_expandable"] for each in after["segments"] if each["address"] == storage.data_ptr()] == [False]


def test_a_buffer_that_other_code_has_reloaded_is_copied_back():
    toy = Toy()
    toy.score()
    toy.weights.untyped_storage().resize_(WEIGHTS)
    toy.twin[0] = toy.weights.fill_(3).clone()
    toy.score()
    toy.check_at_rest()


def test_tensors_that_have_changed_places_keep_their_values():
    tensors = [torch.zeros(8), torch.ones(8)]
    packed = PackedTensors(lambda: tensors, CPU, LateCopies())
    packed.start_offload()
    tensors.reverse()
    packed.start_fetch()
    packed.finish()
    assert [float(tensor.mean()) for tensor in tensors] == [1, 0]


def test_a_host_that_cannot_hold_the_optimizers_state_is_named_at_start_up(monkeypatch):
    toy = Toy()
    monkeypatch.setattr(pinned, "measure_host", lambda: Host(GIB // 2, None))
    toy.store._optimizer.reserve = lambda leaves: PackedTensors(list, CPU, toy.copies).reserve([3 * GIB])
    with pytest.raises(ConfigError, match=r"needs 3.0 GiB more of pinned host memory .* has 0.500 GiB free"):
        Offloader({"actor": toy.store}, OffloadPlan(), Meter(CPU, card()))


def test_a_peak_that_comes_too_close_sends_the_other_models_away(caplog):
    memory = card(free=30 * GIB)
    toys, offloader = trainer(OffloadPlan(frozenset(KEEPING_ORDER)), memory)
    for most, roles in ((28.9, {"actor", "ref", "critic"}), (29.5, {"actor"})):
        memory.most = int(most * GIB)
        offloader._meter.note_peak("actor")
        step(toys, offloader)
        assert {part.role for part in on_device(toys)} == roles
    offloader.end_update()
    assert offloader.last_step.least_free == GIB // 2
    assert "also offloads critic (parameters, optimizer state, gradients), ref (parameters)" in caplog.text
    assert "would have 0.500 GiB of GPU memory to spare, and the margin is 1.0 GiB" in caplog.text


@given(st.lists(st.integers(0, 9), min_size=7, max_size=7), st.integers(-30, 10), st.integers(-30, 10))
def test_offloading_more_frees_enough_and_starts_with_the_cheapest(sizes, spare, at_peak):
    kept = dict(zip(KEEPING_ORDER, sizes, strict=True))
    leaving = parts_to_offload(kept, spare, Peak(at_peak, "actor"), margin=2)
    others = [part for part in kept if part.role != "actor"]
    assert spare + sum(kept[part] for part in leaving) >= min(2, spare + sum(sizes))
    assert at_peak + sum(kept[p] for p in leaving if p in others) >= min(2, at_peak + sum(map(kept.get, others)))
    assert bool(leaving) <= (min(spare, at_peak) < 2)
    if ("actor", PARAMETERS) in leaving:
        assert spare + sum(sizes[1:]) < 2 and (("actor", GRADIENTS) in leaving or not kept["actor", GRADIENTS])
