#!/usr/bin/env bash
# Leaves verl 0.5.0's stack and this package in .venv-verl05, for the tests. Run scripts/setup.sh first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
env=.venv-verl05
pins=requirements/verl05

wanted=$({ pwd -P; cat $pins/*.txt pyproject.toml; } | cksum)
if [[ $(cat $env/.ready 2>/dev/null) == "$wanted" ]] && $env/bin/python -c '' 2>/dev/null; then
  exit 0
fi

# verl 0.5's images have Python 3.10. For .venv's 3.12, megatron-core has no wheel and is compiled.
pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-${HOME:-}/.pyenv}")
for python in python3.10 "$pyenv_root"/versions/3.1[01]*/bin/python python3.11 .venv/bin/python; do
  "$python" -c '' 2>/dev/null && break
done
echo "setup: installing verl 0.5.0's stack into $env (about 6 GB), with $("$python" --version)" >&2
"$python" -m venv --clear --without-pip $env

install() {
  .venv/bin/python -m uv pip install --quiet --python $env/bin/python --no-deps "$@" && return
  echo "setup: uv failed; trying pip, which is slower but knows your pip settings" >&2
  .venv/bin/python -m pip --python $env/bin/python install --quiet --disable-pip-version-check --no-deps "$@" >&2
}
install -r $pins/stack.txt -r $pins/unresolved.txt
install -r $pins/sglang-0.4.8.txt --target $env/sglang-0.4.8
install --no-build-isolation --editable .
echo "$wanted" >$env/.ready
