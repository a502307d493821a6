#!/usr/bin/env bash
# Leaves verl 0.5.0's stack and this package in .venv-verl05, for the tests. Run scripts/setup.sh first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/other_environment.sh
source scripts/other_environment.sh .venv-verl05 requirements/verl05

# verl 0.5's images have Python 3.10. For .venv's 3.12, megatron-core has no wheel and is compiled.
pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-${HOME:-}/.pyenv}")
for python in python3.10 "$pyenv_root"/versions/3.1[01]*/bin/python python3.11 .venv/bin/python; do
  "$python" -c '' 2>/dev/null && break
done
create "$python" "verl 0.5.0's stack (about 6 GB)"
install -r "$pins/stack.txt" -r "$pins/unresolved.txt"
install -r "$pins/sglang-0.4.8.txt" --target "$env/sglang-0.4.8"
finish
