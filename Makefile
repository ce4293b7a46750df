SHELL := bash
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test lint format test-oldest test-servers bench gpu-check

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

# What leans on transformers and datasets, on their oldest supported releases. They are laid over .venv, not into it.
test-oldest: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/oldest \
		transformers==5.17.0 datasets==4.7.0 huggingface-hub==1.33.0 httpx httpcore certifi requests urllib3 charset-normalizer
	PYTHONPATH=$(CURDIR)/build/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest --quiet -p xdist.plugin \
		--numprocesses 2 --dist loadfile -k 'not compiled' tests/test_benchmarks.py tests/engine/test_gradients.py tests/model/test_model.py tests/train/test_trainer.py

test-servers: $(READY)
	scripts/check-servers --quiet

bench: $(READY)
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.convert
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.ablation
	$(BIN)/python -m benchmarks.train

# `make gpu-check RUN_WITH=python` uses an environment that is there already, and so needs no network.
RUN_WITH ?= $(BIN)/python
gpu-check: $(if $(filter $(BIN)/python,$(RUN_WITH)),$(READY))
	$(RUN_WITH) -m benchmarks.gpu_check
