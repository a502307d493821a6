"""Jobs for the memory budget, on made-up GPUs."""

from hypothesis import strategies as st

from harness.jobs import ACTOR, MEGATRON, ROLLOUT, verl_job
from verl_sglang_fast.glue.verl.autotune.tuner import Tuner
from verl_sglang_fast.glue.verl.config import parse_job
from verl_sglang_fast.memory.estimates import ModelDims
from verl_sglang_fast.memory.inputs import EngineFootprint, GpuSnapshot, ParameterCounts
from verl_sglang_fast.memory.job import GIB, Engine, Gpu, Job, Model, Part, SyncBuffers

TOKEN = 128 << 10
FILLS_ANY_CARD = ["data.max_response_length=15872", f"{ACTOR}.use_dynamic_bsz=True"]
FIELDS = {"num_attention_heads": 16, "num_hidden_layers": 4}


def tuner(*overrides, free=(79,) * 4, weights=32, trained=0.5, host=None):
    """An engine of `weights` GiB in all, and `trained` billion parameters a rank, on 80 GiB cards with `free` GiB."""
    layout = [f"trainer.n_gpus_per_node={len(free)}", f"{ROLLOUT}.tensor_model_parallel_size=4"]
    job = verl_job(*layout, f"{MEGATRON}.use_distributed_optimizer=False", *overrides)
    shares = {"actor": ParameterCounts(int(trained * GIB))}
    snapshots = [GpuSnapshot("node", 80 * GIB, int(gib * GIB), shares, host) for gib in free]

    def measure(arguments):
        size, dims = arguments["tp_size"], ModelDims(4, 1024, 4096, 4096, 0, 32768)
        return EngineFootprint(weights * GIB // size, TOKEN, True, size, 32768, False, dims)

    return Tuner(parse_job(job), snapshots, FIELDS, measure)


def gibs(most):
    return st.integers(0, most * 16).map(lambda n: n * GIB // 16)


models = st.builds(
    Model, st.just("actor"), *[gibs(8)] * 6, parameters_stay=st.booleans(), optimizer_stays=st.booleans()
)
occupied = gibs(20).map(lambda nbytes: Part("other", nbytes, "measured"))
jobs = st.builds(
    Job,
    gpus=st.tuples(*[st.builds(Gpu, st.just("node"), st.just(80 * GIB), occupied, st.tuples(models), gibs(3))] * 4),
    engine=st.builds(Engine, st.sampled_from([1, 2, 4]), gibs(50), st.just(TOKEN), gibs(2), gibs(5), gibs(5)),
    sync=st.builds(SyncBuffers, st.none(), st.just(4), gibs(1), st.booleans()),
    sequence_tokens=st.integers(100, 10_000),
    useful_tokens=st.none() | st.integers(10_000, 10**6),
    cache_sleeps=st.booleans(),
)
