"""What `bench --part grpo` runs, and what it compares."""

import pytest

from verl_sglang_fast.cli import main
from verl_sglang_fast.cli.bench.grpo import _overrides
from verl_sglang_fast.cli.bench.grpo_contenders import CONTENDERS, choose_contenders
from verl_sglang_fast.cli.bench.grpo_results import _MARKS, GrpoResults, GrpoRun


def gains(**switches):
    runs = {}
    for key, seconds in switches.items():
        run = GrpoRun(0.1, [], 1.0, 10, seconds, [], 0.1, dict.fromkeys(_MARKS, 1.0), 0)
        runs[CONTENDERS[key.replace("_", "-")].name] = run
    table = GrpoResults("a GPU", runs, 1, 16, 0.5).as_text().split("\n\n")[1]
    return [word for word in table.split() if word.endswith("x")]


def test_a_gain_is_only_over_a_stock_that_keeps_as_much_on_the_gpu():
    assert gains(stock_resident=0.3, fast_auto=0.1, stock_offloaded=4, fast_offloaded=0.5) == ["3.0x", "8.0x"]
    assert gains(stock_offloaded=4, fast_auto=0.1, fast_resident=0.1) == []


def test_the_resident_pair_differs_only_in_the_rollouts_name():
    stock, ours = (set(_overrides("cuda", each)) for each in choose_contenders(["fast-resident", "stock-resident"]))
    assert stock ^ ours == {f"actor_rollout_ref.rollout.name={name}" for name in ("sglang", "sglang_fast")}
    assert not any(override.endswith(("offload=True", "free_cache_engine=True")) for override in stock)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--part", "grpo", "--contenders", "stock"], "'stock' is not a contender. Give some of these"),
        (["--contenders", "fast-auto"], "only --part grpo takes"),
    ],
)
def test_a_wrong_choice_is_refused_at_once(capsys, words, message):
    assert main(["bench", *words]) == 2 and message in capsys.readouterr().err
