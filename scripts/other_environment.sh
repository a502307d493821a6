# shellcheck shell=bash
# For a script that sets up a second environment: source other_environment.sh FOLDER PINS_FOLDER
# It ends that script if the environment is up to date.
env=$1
pins=$2

wanted=$({ pwd -P; cat "$pins"/*.txt pyproject.toml; } | cksum)
if [[ $(cat "$env/.ready" 2>/dev/null) == "$wanted" ]] && "$env/bin/python" -c '' 2>/dev/null; then
  exit 0
fi

create() {
  echo "setup: installing $2 into $env, with $("$1" --version)" >&2
  "$1" -m venv --clear --without-pip "$env"
}

install() {
  .venv/bin/python -m uv pip install --quiet --python "$env/bin/python" --no-deps "$@" && return
  echo "setup: uv failed; trying pip, which is slower but knows your pip settings" >&2
  .venv/bin/python -m pip --python "$env/bin/python" install --quiet --disable-pip-version-check --no-deps "$@" >&2
}

finish() {
  install --no-build-isolation --editable .
  echo "$wanted" >"$env/.ready"
}
