# Each target builds the environment that it needs, in .venv.
PYTHON ?= python3
# The tested release. `make demo TORCH=torch` takes the newest instead.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/.core
	@$(BIN)/nimble-moe demo

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# GPU machines often have a vendor's torch and no network, so what is installed comes first.
gpu-check:
	@if $(PYTHON) -c "import numba, scipy, torch, triton" 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) --no-print-directory .venv/.core || exit; python=$(BIN)/python; fi; \
	PYTHONPATH=.:triton_kernels:$$PYTHONPATH $$python tests/gpu_check.py

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check "$(TORCH)"
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev,megatron]" megatron-core==0.16.1
	@touch $@
