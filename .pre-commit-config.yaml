# The hooks use the tools that `make lint` installs, so their versions are pinned in one place.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^tb_debugger_plugin/.*\.py$
        pass_filenames: false
      - id: frontend
        name: biome and tsc
        entry: npm --prefix frontend run check
        language: system
        files: ^frontend/
        pass_filenames: false
