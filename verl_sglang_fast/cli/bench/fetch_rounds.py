"""The real rounds of one offloaded rank of eight, for `fetch_speed`. It is run as a module, on the CPU."""

from __future__ import annotations

import pickle
from pathlib import Path

from verl_sglang_fast.cli.bench import scale_steps as steps
from verl_sglang_fast.cli.bench.scale import JOBS, count_job_rounds, trace_job
from verl_sglang_fast.sender.direct.round_tables import ExchangeRound

_MODELS = ("Moonlight-16B", "Qwen3-30B-A3B")


def rounds_of_rank_zero(name: str) -> list[ExchangeRound]:
    traced = trace_job(name, JOBS[name], Path(name).resolve())
    requests = {rank: data for place in traced.pointers for rank, data in place.requests.get(0, {}).items()}
    return steps.cut_rounds(JOBS[name].ranks, count_job_rounds(traced.pointers), requests)


if __name__ == "__main__":
    Path("rounds.pickle").write_bytes(pickle.dumps({name: rounds_of_rank_zero(name) for name in _MODELS}))
