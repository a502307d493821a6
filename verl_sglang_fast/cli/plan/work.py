"""The slow part of `plan`, which imports the stack. It is run as a module, on the portable stack."""

from __future__ import annotations

import pickle
from pathlib import Path

from verl_sglang_fast.cli.plan.answer import make_plan
from verl_sglang_fast.cli.plan.builder import StackBuilder
from verl_sglang_fast.cli.plan.measurements import Measurements
from verl_sglang_fast.cli.plan.question import ANSWER, QUESTION, Plan, Question
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.glue.verl09.fixes.heap import freeze_heap


def build_and_plan(question: Question, scratch: Path) -> Plan | ConfigError:
    freeze_heap()  # the builds and the searches make much garbage
    try:
        return make_plan(question, Measurements(question, StackBuilder(question, scratch / "model")))
    except ConfigError as error:
        return error


if __name__ == "__main__":
    Path(ANSWER).write_bytes(pickle.dumps(build_and_plan(pickle.loads(Path(QUESTION).read_bytes()), Path.cwd())))
