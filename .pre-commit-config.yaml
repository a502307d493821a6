# These run the pinned tools in .venv, which scripts/setup.sh makes.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: shellcheck
        name: shellcheck
        entry: .venv/bin/shellcheck -x
        language: system
        types: [shell]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(verl_sglang_fast|scripts)/.*\.py$
        pass_filenames: false
