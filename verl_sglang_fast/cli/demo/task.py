"""The toy task: answer in lower-case letters. verl loads this file by its path, for `compute_score`."""

from __future__ import annotations

import string
from pathlib import Path

RESPONSE_TOKENS = 8


def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: object) -> float:
    """The share of the answer's tokens that are such letters: about 1 in 20 for a random model."""
    return sum(character in string.ascii_lowercase for character in solution_str) / RESPONSE_TOKENS


def write_prompts(path: Path, count: int) -> None:
    import pyarrow
    import pyarrow.parquet

    rows = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": f"Word {number}?"}],
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": number},
        }
        for number in range(count)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
