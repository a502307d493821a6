#!/usr/bin/env bash
# Leaves the stack of requirements/next and this package in .venv-next, for the long tests. Run scripts/setup.sh first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/other_environment.sh
source scripts/other_environment.sh .venv-next requirements/next

create .venv/bin/python "PyTorch 2.13's stack (about 9 GB)"
install -r "$pins/stack.txt" -r "$pins/unresolved.txt"
finish
