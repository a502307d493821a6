"""No feature makes a job slower than under stock verl. The models are small on the CPU, and of a billion on a GPU."""

import os
from unittest import mock

import pytest
from harness.beside_stock import CASES, time_job

pytestmark = [pytest.mark.stack, pytest.mark.long]

NOISE = 1.25
"""Each job runs once, and its processes may share two cores."""


@pytest.mark.parametrize("case", CASES)
def test_a_job_is_no_slower_than_under_stock(case, tmp_path):
    with mock.patch.dict(os.environ):
        stock, ours = (time_job(case, rollout, tmp_path) for rollout in ("sglang", "sglang_fast"))
    print({what: (round(stock[what], 3), round(ours[what], 3)) for what in stock})
    assert ours["agreement"] > 0.95
    timed = {"switch", "training", "save", "resume"} & stock.keys()
    assert [what for what in timed if ours[what] > NOISE * stock[what]] == []
