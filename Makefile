SHELL := bash
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test lint format test-kernels test-oldest test-servers bench gpu-check

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[media,dev]'
	touch $@

demo: $(READY)
	$(BIN)/gemma4-ft train demo

test: $(READY)
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# What needs a compiler: the layers on this CPU, and the GPU kernels, built ahead of time and interpreted.
test-kernels: $(READY)
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 tests/kernels/test_compiled.py tests/kernels/test_builds.py
	TRITON_INTERPRET=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 tests/kernels/test_interpreted.py

# GPU images lag behind, so a checkout must run from source on Python 3.12 with these releases and without extras.
OLD_PYTHON ?= python3.12
OLDEST := build/oldest
$(OLDEST)/.installed: pyproject.toml
	$(OLD_PYTHON) -m venv $(OLDEST)
	$(OLD_PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/python -m pip install --quiet --requirement $(OLDEST)/requirements.txt pytest pytest-xdist \
		torch==2.11.0 transformers==5.17.0 datasets==4.7.0
	touch $@

test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(CURDIR) GEMMA4_FT_TEST_DATA= $(OLDEST)/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile \
		-k 'not (E4B or 12B or 31B or sparse or micro_batches or lost_gradients or test_compiled and E2B)' \
		tests/kernels/test_compiled.py tests/check tests/engine/test_gradients.py tests/train/test_trainer.py tests/generate/test_generate.py

test-servers: $(READY)
	scripts/check-servers --quiet

bench: $(READY)
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.convert
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.train

# `make gpu-check RUN_WITH=python` uses an environment that is there already, and so needs no network.
RUN_WITH ?= $(BIN)/python
gpu-check: $(if $(filter $(BIN)/python,$(RUN_WITH)),$(READY))
	$(RUN_WITH) -m gemma4_ft check $(SIZES)
