PYTHON ?= python3
# For a CUDA or CPU build in particular, add pip's options: make serve TORCH='torch==2.13.0 --index-url ...'
TORCH ?= torch==2.13.0
BIN := .venv/bin
GPU_PYTHON ?= $(if $(shell $(BIN)/python -c 'import pytest' 2>/dev/null && echo works),$(BIN)/python,$(PYTHON))

.PHONY: serve serve-deepspeed test test-slow gpu-check lint format bench chaos architectures docs

serve: .venv/installed
	exec $(BIN)/rollserve serve $(ARGS)

serve-deepspeed: .venv/installed
	$(BIN)/pip install -q -e ".[deepspeed]"
	exec $(BIN)/rollserve serve -s examples/deepspeed $(ARGS)

test: lint
	$(BIN)/pytest -n 3 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow -n 2 --dist loadfile --ignore tests/gpu; tests=$$?; \
	$(BIN)/python -m tests.gpu.check && exit $$tests

# It builds and fetches nothing, so that it runs on a machine with no network.
gpu-check:
	$(GPU_PYTHON) -m tests.gpu.check $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

architectures: .venv/installed-dev
	$(BIN)/python -m tests.architectures $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m rollserve.config.reference docs/configuration.md

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e ".[dev]"
	touch $@
