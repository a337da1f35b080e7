# Each target builds the environment that it needs, in .venv.
PYTHON ?= python3
# The tested release. `make demo TORCH=torch` takes the newest instead.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Most of what is installed is never imported, so Python compiles the rest as it goes.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick compiled lint gpu-check test-windows test-torchtitan test-newest-megatron test-oldest test-installs

demo: .venv/.core
	@$(BIN)/nimble-moe demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

QUICK_TESTS := planning topology health workloads test_config.py test_patching.py
QUICK_TESTS += group/test_bad_input.py group/test_route_tuner.py cuda/test_cuda_model.py
QUICK_TESTS += dispatch/test_routes.py dispatch/test_static_dispatcher.py alltoall/test_tensor_forms.py
# The two tests left out by name wait for numba's compiler.
test-quick: compiled
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(QUICK_TESTS:%=tests/%) \
		-k "not renews_the_cache and not another_kind_of_cpu"

# Fills numba's cache. Otherwise each of pytest's workers would compile the same.
compiled: .venv/.dev
	$(BIN)/python -c "from nimble_moe.dispatch.warmup import warm_up; warm_up()"
	$(BIN)/python -c "from nimble_kernels.warmup import warm_host_kernels as warm; warm()"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# What CI has no time for: windows on every shape of group, and under Megatron and DeepSpeed.
test-windows: .venv/.dev
	NIMBLE_TESTS_ALL_SHAPES=1 $(BIN)/pytest tests/dispatch/test_windows.py
	NIMBLE_NVLINK=window $(BIN)/pytest --numprocesses 2 tests/megatron/test_megatron.py tests/deepspeed/test_deepspeed.py

# What CI has no time for: Inductor, and torchtitan's other kinds of parallelism.
test-torchtitan: .venv/.dev
	NIMBLE_TESTS_ALL_SHAPES=1 $(BIN)/pytest tests/torchtitan

# The newest megatron-core needs Python 3.12: make test-newest-megatron PYTHON=python3.12
test-newest-megatron:
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 12) and 'Set PYTHON to 3.12 or newer.')"
	$(PYTHON) -m venv --system-site-packages .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --editable ".[dev,wandb]" megatron-core
	.venv-newest/bin/python -m pytest tests/megatron

# With OLD_PYTHON, an environment that has that torch already is used as it is.
OLDEST := torch==2.6.* numpy==1.26.* numba==0.60.* scipy==1.11.* matplotlib==3.7.* rich==13.0.*
OLDEST += pyroute2==0.9.1 nvidia-ml-py==12.555.*
CORE_TESTS := alltoall/test_drop_in group/test_bad_input group/test_steering health/test_counters
CORE_TESTS += health/test_controller alltoall/test_install alltoall/test_device_mesh
CORE_TESTS += topology/test_discovery dispatch/test_dispatcher telemetry/test_recording
CORE_TESTS += dispatch/test_static_dispatcher dispatch/test_lending
test-oldest:
	$(or $(OLD_PYTHON),$(PYTHON)) -m venv --system-site-packages .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable . $(OLDEST:%="%") psutil pytest-timeout pytest-xdist
	.venv-oldest/bin/python -m pytest --numprocesses 2 $(CORE_TESTS:%=tests/%.py)

test-installs:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/installs.sh

# GPU machines often have a vendor's torch and no network, so what is installed comes first.
gpu-check:
	@if $(PYTHON) -c "import hjson, numba, scipy, torch, triton" 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) --no-print-directory .venv/.core || exit; python=$(BIN)/python; fi; \
	PYTHONPATH=.:triton_kernels:$$PYTHONPATH $$python tests/gpu_check.py

.venv/.core: pyproject.toml $(wildcard hook/nimble_moe_hook.*)
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable .
	@touch $@

# All that torchtitan's tests import. Its other dependencies would bring in pandas and pyarrow.
TORCHTITAN := torchtitan==0.3.0 spmd_types==0.2.3 torchdata==0.11.0 tyro==1.0.17
TORCHTITAN += docstring-parser==0.18.0 typeguard==4.8.0
.venv/.dev: .venv/.core
	$(INSTALL) --editable ".[dev,megatron,deepspeed,wandb]" \
		megatron-core==0.16.1 deepspeed==0.20.3 transformers==5.27.1
	$(INSTALL) --no-deps $(TORCHTITAN)
	@touch $@
