#!/usr/bin/env bash
# Sets up .venv and runs the demo. Arguments go to `verl-sglang-fast demo`, for example: --rollout sglang
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/verl-sglang-fast" demo "$@"
