"""What a forward pass keeps of a weight follows each sync, at the same address."""

import copy
import gc
import random

import pytest
import torch
from harness.toy import Holder, Pair
from torch.nn import functional

from verl_sglang_fast.receiver.coverage import Start, set_start
from verl_sglang_fast.receiver.passes import PassWatch

BOTH_PATHS = pytest.mark.parametrize("path", ["direct", "stream"])


def padded(model):
    rows = torch.empty(12, 8).zero_()
    rows[:8].copy_(model.a)
    return rows[:8]


FORMS = {
    "a cast": lambda model: model.a.data.double(),
    "a transposed copy": lambda model: model.a.t().contiguous(),
    "two weights joined": lambda model: torch.cat([model.a, model.b])[4:12],
    "arithmetic in place": lambda model: (model.a + 1).mul_(model.b).exp_(),
    "rows in another order": lambda model: model.a[torch.arange(8).flip(0)],
    "padding": padded,
    "padding by a function": lambda model: functional.pad(model.b, (0, 8))[:, :8],
}


class Keeping(Holder):
    """It makes `form` of its weights at the first pass of each length, and from then on uses that."""

    def __init__(self, form, watched=True):
        super().__init__({name: torch.rand(8, 8) for name in "ab"})
        self.form, self.kept = form, {}
        if watched:
            set_start(self, Start(PassWatch(self, len)))

    def forward(self, hidden):
        if len(hidden) not in self.kept:
            self.kept[len(hidden)] = self.form(self)
        self.last = hidden @ self.kept[len(hidden)].float()
        return self.last


def train(trainer):
    for parameter in trainer.parameters():
        parameter.data.uniform_()


@BOTH_PATHS
@pytest.mark.parametrize("inference", [False, True], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_kept_form_follows_each_sync(form, inference, path):
    engine, trainer, hidden = Keeping(form), Keeping(form, watched=False), torch.rand(3, 8)
    with torch.inference_mode(inference):
        engine(hidden)
    address, pair = engine.kept[3].data_ptr(), Pair(trainer, engine, path=path)
    for length in (3, 3, 2, 2):  # the second length first runs between syncs
        train(trainer)
        assert pair.sync().path == path
        assert engine(hidden[:length]).equal(hidden[:length] @ form(trainer).float())
    assert engine.kept[3].data_ptr() == address


@pytest.mark.parametrize("seed", range(30))
def test_a_drawn_chain_of_caches_follows_each_sync(seed):
    """Each length's cache is made from the weights and from the caches before it."""
    draw = random.Random(seed)
    steps = [torch.add, torch.matmul, lambda x, y: x.t().clone().sub_(y), lambda x, y: torch.cat([x[:3], y[3:]])]
    chain = [(draw.choice(steps), draw.randrange(2 + n), draw.randrange(2 + n)) for n in range(4)]

    def form(model):
        step, left, right = chain[len(model.kept)]
        values = [model.a, model.b, *model.kept.values()]
        return step(values[left], values[right])

    engine, trainer = Keeping(form), Keeping(form, watched=False)
    pair = Pair(trainer, engine, path=draw.choice(["direct", "stream"]))
    for count in range(1, 5):
        train(trainer)
        pair.sync()
        fresh = copy.deepcopy(trainer)
        for hidden in (torch.rand(length, 8) for length in range(1, count + 1)):
            assert engine(hidden).equal(fresh(hidden))


def test_what_depends_on_a_request_or_on_an_unseen_kernel_is_left_alone():
    def by_a_kernel(model):
        result = torch.empty(8, 8)
        result.numpy()[:] = 7
        return result * model.a

    engine = Keeping(by_a_kernel)
    engine(torch.rand(3, 8))
    before = engine.kept[3].clone(), engine.last.clone()
    Pair(Keeping(None, watched=False), engine).sync()
    assert engine.kept[3].equal(before[0]) and engine.last.equal(before[1])


def test_the_watch_keeps_no_memory_alive():
    engine = Keeping(FORMS["a cast"])
    engine(torch.rand(3, 8))
    kept = torch.multiprocessing.reductions.StorageWeakRef(engine.kept.pop(3).untyped_storage())
    gc.collect()
    assert kept.expired()
    assert Pair(Keeping(None, watched=False), engine).sync().proved


def test_a_function_that_first_runs_in_a_watched_pass_is_compiled_all_the_same():
    graphs = []
    double = torch.compile(lambda weight: weight.double(), backend=lambda graph, _: graphs.append(graph) or graph)
    Keeping(lambda model: double(model.a))(torch.rand(3, 8))
    double(torch.rand(8, 8))
    assert graphs


def test_a_model_that_is_compiled_from_its_first_pass_is_watched_and_then_runs_compiled():
    engine, trainer, hidden, graphs = Keeping(FORMS["a cast"]), Keeping(None, watched=False), torch.rand(3, 8), []
    compiled = torch.compile(torch.no_grad()(engine.forward), backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(hidden)
    assert not graphs
    Pair(trainer, engine).sync()
    assert compiled(hidden).equal(hidden @ trainer.a) and len(graphs) == 1
