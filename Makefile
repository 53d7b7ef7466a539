PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test quick gpu-test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mitoray needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/mitoray demo

test: install
	$(BIN)/python -m pytest

quick: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -m "not ray and not slow" --numprocesses 2

# Downloads nothing: it runs in .venv if there is one, and else in the Python at hand.
gpu-test:
	MITORAY_TEST_DEVICE=cuda HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) \
		-m pytest --confcutdir=tests/devices tests/devices

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
