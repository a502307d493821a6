#!/usr/bin/env bash
# Leaves Transformer Engine's Python layers in .te-overlay, for the tests. Run scripts/setup.sh first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
overlay=.te-overlay
pins=requirements/transformer-engine.txt

wanted=$(cksum <$pins)
if [[ $(cat $overlay/.ready 2>/dev/null) == "$wanted" ]]; then
  exit 0
fi

echo "setup: installing Transformer Engine's Python layers into $overlay (about 90 MB)" >&2
rm -rf $overlay
what=(--quiet --no-deps --target "$overlay" -r "$pins")
if ! .venv/bin/python -m uv pip install --python .venv/bin/python "${what[@]}"; then
  echo "setup: uv failed; trying pip, which is slower but knows your pip settings" >&2
  .venv/bin/python -m pip install --disable-pip-version-check --upgrade "${what[@]}" >&2
fi
echo "$wanted" >$overlay/.ready
