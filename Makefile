PYTHON ?= python3
# Which torch to install, for example TORCH=torch==2.11.0. By default, the newest that is supported.
TORCH ?=
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu-kit gpu-check

demo: $(VENV)/.package
	$(BIN)/lightning-vocal demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet

# Run this one where there is a network, and take .gpu-kit along with the checkout.
GPU_PYTHON ?= 3.12
gpu-kit: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu_kit --python $(GPU_PYTHON)

# Installs nothing: it runs in the GPU machine's own environment, which may be offline.
REPORT ?= runs/gpu-check
DEVICE ?= cuda
ifdef WEIGHTS
gpu-check: export LIGHTNING_VOCAL_WEIGHTS = $(abspath $(WEIGHTS))
endif
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --out $(REPORT) --device $(DEVICE) $(if $(ONLY),--only $(ONLY)) $(if $(SWEEP),--sweep)

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet $(TORCH) --editable .
	touch $@

# ESPnet is only an oracle for the tests, and its own dependencies would replace torch.
$(VENV)/.dev: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps espnet==202511
	touch $@
