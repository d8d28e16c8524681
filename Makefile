# `make demo` and `make test` need only Python 3.10 or later: they create .venv themselves.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.examples
	$(BIN)/python examples/digits.py fit --config examples/digits.yaml

test: .venv/.dev
	$(BIN)/python -m pytest -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first, so that no other package picks its version.
.venv/.examples .venv/.dev: .venv/.%: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
