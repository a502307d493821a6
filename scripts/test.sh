#!/usr/bin/env bash
# Sets up .venv and two overlays, and runs lint, types and tests; then the same for verl 0.5 in .venv-verl05.
# With arguments, which go to pytest, it tests only verl 0.9, or only verl 0.5 if the first is --verl-0.5:
#   -m "not stack"   the quick subset
#   -m long          the runs that are too slow for CI
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH

test_verl_05() {
  scripts/setup_verl05.sh
  local pytest=(.venv-verl05/bin/python -m pytest -m "not long" tests/verl05)
  "${pytest[@]}" tests/unit/test_tracer.py "$@"
  PYTHONPATH=$PWD/.venv-verl05/sglang-0.4.8 "${pytest[@]}" --ignore tests/verl05/test_recipes.py "$@"
}

if [[ ${1:-} == --verl-0.5 ]]; then
  test_verl_05 "${@:2}"
  exit
fi
scripts/setup_overlay.sh .te-overlay requirements/transformer-engine.txt
scripts/setup_overlay.sh .saver-overlay requirements/memory-saver.txt
ruff check .
ruff format --check .
shellcheck -x scripts/*.sh recipes/*.sh .ci/run
mypy
python -m pytest -m "not long" --durations=20 "$@"
(($#)) || test_verl_05
