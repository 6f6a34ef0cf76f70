# Each target sets up what it needs in $(VENV). Only Python 3.15 or newer is required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most installed modules are never imported, so each is compiled on first use, and cached.
INSTALL := $(BIN)/python -m pip install --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE
# One worker per core, each with one thread. A test file stays on one worker, to share its fixtures.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 \
	--dist loadfile --no-loadscope-reorder

.PHONY: install-dev demo test test-quick test-extended lint format docs

install-dev: $(VENV)/.installed-dev

demo: $(VENV)/.installed
	$(BIN)/msae bench quick

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not extended"

test-extended: docs
	$(PYTEST) -m extended

test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow and not network and not extended"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Sphinx checks only the pages that it writes, so all are read afresh.
docs: $(VENV)/.installed-dev
	$(BIN)/python -m sphinx --fresh-env --fail-on-warning --quiet $(SPHINXOPTS) docs build/site

# pip comes last into a new environment, so a half-made one is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or newer is needed; name one, as in: make demo PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[all]'
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.installed
