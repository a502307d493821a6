"""An actor whose parameters are tensor subclasses, as they are with Megatron's `fp8_param`."""

import pytest

from verl05.cluster import cluster
from verl05.jobs import OURS, ROLLOUT, tiny_job

pytestmark = pytest.mark.stack

LIBRARY = "actor_rollout_ref.model.external_lib=verl05.wrapped_parameters"


@pytest.mark.parametrize("offload", [pytest.param(False, marks=pytest.mark.long), True])
def test_it_is_streamed_and_says_why(checkpoints, offload):
    job = [f"{ROLLOUT}.name=sglang_fast", LIBRARY, f"{OURS}.sleep=drop", *tiny_job(offload=offload)]
    job.append(f"{OURS}.bucket_mb={1 / 64}")  # so that a wrapped tensor travels in chunks
    with cluster(checkpoints("moonlight"), job) as ranks:
        assert ranks.sync_a_b_a() == [(1, 0), (1, 1), (1, 1)]  # the first sync stands in for a trace
        assert "linear_proj.weight is a Wrapped" in ranks.all("messages")[0]
