import json
import subprocess
import sys

import pytest
from harness.jobs import RECIPES


@pytest.fixture
def home(tmp_path):
    """A folder with an awkward name, and the recipes' data in it."""
    folder = tmp_path / 'my files, it\'s "here"'
    folder.mkdir()
    rows = [{"question": f"What is {n} + 1?", "answer": f"Count on.\n#### {n + 1}"} for n in range(32)]
    (folder / "raw.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = ["--train", folder / "raw.jsonl", "--test", folder / "raw.jsonl", "--out", folder]
    subprocess.run([sys.executable, RECIPES / "prepare_gsm8k.py", *given], check=True)
    return folder
