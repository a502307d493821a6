#!/usr/bin/env bash
# Sets up .venv and runs lint, types and tests. Arguments go to pytest:
#   -m "not stack"   the quick subset
#   -m long          the runs that are too slow for CI
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH

ruff check .
ruff format --check .
shellcheck -x scripts/*.sh recipes/*.sh .ci/run
mypy
exec python -m pytest -m "not long" "$@"
