#!/usr/bin/env bash
# setup_overlay.sh FOLDER PINS leaves those packages in a folder that some tests put on PYTHONPATH.
# Run scripts/setup.sh first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
overlay=${1:?give the folder}
pins=${2:?give the requirements file}

wanted=$(cksum <"$pins")
if [[ $(cat "$overlay/.ready" 2>/dev/null) == "$wanted" ]]; then
  exit 0
fi

echo "setup: installing $pins into $overlay" >&2
if [[ -e $overlay/.ready ]]; then # only a folder that this script made
  rm -r "$overlay"
fi
what=(--quiet --no-deps --target "$overlay" -r "$pins")
if ! .venv/bin/python -m uv pip install --python .venv/bin/python "${what[@]}"; then
  echo "setup: uv failed; trying pip, which is slower but knows your pip settings" >&2
  .venv/bin/python -m pip install --disable-pip-version-check --upgrade "${what[@]}" >&2
fi
echo "$wanted" >"$overlay/.ready"
