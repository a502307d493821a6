"""The task for a pretrained model: name a country's capital, briefly. verl imports this file for `compute_score`.

A small model knows these capitals, but samples a wrong one about every other time. A larger one can still be briefer.
"""

from __future__ import annotations

import re
from pathlib import Path

RESPONSE_TOKENS = 10
CAPITALS = {
    "Austria": "Vienna",
    "Egypt": "Cairo",
    "Greece": "Athens",
    "Italy": "Rome",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Poland": "Warsaw",
}
"""Every step asks for all of them, so that its reward can be compared with the last."""

Chat = list[dict[str, str]]


def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: object) -> float:
    """0 without the capital. With it, from 1 for that word alone down towards 0.5."""
    words = re.findall(r"\w+", solution_str.lower())
    if ground_truth.lower() not in words:
        return 0.0
    return 0.5 + 0.5 / len(words)


def chats(with_system_turn: bool) -> list[Chat]:
    """A system turn of our own keeps a template from adding its longer one, which would slow every step."""
    system = [{"role": "system", "content": "Be brief."}] if with_system_turn else []
    return [[*system, {"role": "user", "content": f"What is the capital of {country}?"}] for country in CAPITALS]


def write_prompts(path: Path, prompts: list[Chat]) -> None:
    import pyarrow
    import pyarrow.parquet

    rows = [
        {
            "data_source": "capitals",
            "prompt": prompt,
            "reward_model": {"style": "rule", "ground_truth": capital},
            "extra_info": {"index": number},
        }
        for number, (prompt, capital) in enumerate(zip(prompts, CAPITALS.values(), strict=True))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
