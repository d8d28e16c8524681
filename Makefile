# `make demo` and `make test` need only Python 3.10 or later: they create .venv themselves.
PYTHON ?= python3
BIN := .venv/bin
# Python compiles each module at its first import, and must be allowed to keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick gpu lint docs

demo: .venv/.examples
	$(BIN)/python examples/digits.py fit --config examples/digits.yaml

test: .venv/.dev .venv/timm .venv/detection
	$(BIN)/python -m pytest -n 2 --dist worksteal
	$(BIN)/python tests/support/mirror.py -n 2 --dist worksteal

quick: .venv/.dev .venv/timm
	$(BIN)/python -m pytest -n 2 -m "not slow and not in_child and not two_ranks"

# The tests that need CUDA, and the benchmarks on it. It installs nothing: it takes PYTHON as it is.
REPORT ?= gpu-report.txt
gpu:
	$(PYTHON) benchmarks/gpu.py --report "$(REPORT)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Any warning fails, such as that for a broken link. All pages are read anew, since a cached one would not warn again.
docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs site

# The tests load only timm's schedulers. It lies apart, since transformers would import it, and it needs torchvision.
.venv/timm: .venv/.dev
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target $@ -c constraints.txt timm
	touch $@

# These lie apart too: with torchvision in sight, each process of the tests would take a second longer to start.
# PyPI's torchvision is built for CUDA. The tests need only its Python code, which loads beside any build of torch once
# it registers no operators.
.venv/detection: .venv/.dev
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target $@ -c constraints.txt torchvision pycocotools
	: > $@/torchvision/_meta_registrations.py
	touch $@

# torch goes first, so that no other package picks its version. Compiling all that is installed would take minutes.
.venv/.examples .venv/.dev: .venv/.%: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt torch
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[$*]"
	touch $@
