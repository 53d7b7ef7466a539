PYTHON ?= $(if $(shell command -v python3.14),python3.14,python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
# Two test processes share the cores, so idle threads must not spin. The hub's client overflows on
# a timeout of years, which some environments set. The tests' many processes share their bytecode.
PYTEST := OMP_WAIT_POLICY=PASSIVE HF_HUB_ETAG_TIMEOUT=600 PYTHONDONTWRITEBYTECODE= \
	$(BIN)/python -m pytest --numprocesses 2

.PHONY: install demo test quick gpu-test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14) and "mitoray needs Python 3.14: make PYTHON=python3.14")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/mitoray demo

# In the folders' order, the cluster's few long tests come early, and no process ends alone on them.
test: install
	$(PYTEST) --dist loadfile --no-loadscope-reorder

quick: install
	$(PYTEST) -q -m "not ray and not slow"

# Downloads nothing: it runs in .venv if there is one, and else in the Python at hand.
gpu-test:
	MITORAY_TEST_DEVICE=cuda HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) \
		-m pytest --confcutdir=tests/devices tests/devices

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
