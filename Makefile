PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test suite lint quick docs install

run: install  ## the demo trial; add overrides with ARGS="train.lr=3e-3"
	$(BIN)/seatrial run $(ARGS)

test: lint suite  ## everything that CI runs

suite: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

quick: install  ## the tests that start no worker and no server
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python scripts/config_reference.py > docs/config.md

install: $(VENV)/.installed

# torch goes first: asked for by another package, it would arrive unpinned and gigabytes large.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "seatrial needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt --editable '.[dev]'
	touch $@
