#!/usr/bin/env bash
# Leaves the pinned stack and this package in .venv. Safe to repeat: with nothing to do it returns at once.
# PYTHON names the Python 3.12 to use, if the search below finds none.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  echo "setup: $*" >&2
  exit 2
}

is_python_312() {
  "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null
}

# megatron-core needs 3.12 or later, and verl needs less than 3.13.
find_python() {
  local candidate pyenv_root
  if [[ -n ${PYTHON:-} ]]; then
    is_python_312 "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.12. Point it at one, or unset it."
    echo "$PYTHON"
    return
  fi
  pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-${HOME:-}/.pyenv}")
  for candidate in python3.12 python3 python "$pyenv_root"/versions/3.12*/bin/python \
    "$(uv python find --system 3.12 2>/dev/null || true)"; do
    if is_python_312 "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  fail "found no Python 3.12. Install one (for example: uv python install 3.12), or set PYTHON to its path."
}

wanted=$({ pwd -P; cat requirements/stack.txt requirements/unresolved.txt pyproject.toml; } | cksum)
if is_python_312 .venv/bin/python && [[ $(cat .venv/.ready 2>/dev/null) == "$wanted" ]]; then
  exit 0
fi

[[ $(uname -sm) == "Linux x86_64" ]] || fail "the pinned stack needs Linux on x86-64, and this is $(uname -sm)."
if [[ -e .venv/bin/python ]] && ! is_python_312 .venv/bin/python; then
  fail ".venv holds another Python than 3.12. Move it away and run this again."
fi
if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  python=$(find_python)
  "$python" -m venv .venv || fail "$python could not make .venv. On Debian and Ubuntu, install python3.12-venv."
fi

echo "setup: installing the pinned stack into .venv (about 9 GB)" >&2
.venv/bin/python -m pip install --quiet --disable-pip-version-check uv==0.13.15 >&2
install() {
  # The files are complete, and the stack's own metadata contradicts itself, so nothing is resolved.
  .venv/bin/python -m uv pip install --quiet --python .venv/bin/python --no-deps "$@" && return
  echo "setup: uv failed; trying pip, which is slower but knows your pip settings" >&2
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps "$@" >&2
}
install -r requirements/stack.txt -r requirements/unresolved.txt
install --no-build-isolation --editable .
echo "$wanted" >.venv/.ready
