PYTHON ?= python3
# Which torch to install, for example TORCH=torch==2.11.0. By default, the newest that is supported.
TORCH ?=
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu-check

demo: $(VENV)/.package
	$(BIN)/lightning-vocal demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing: it runs in the GPU machine's own environment, which may be offline.
# WEIGHTS is a folder with the segmentation model's model.onnx; without it, that is downloaded.
REPORT ?= runs/gpu-check
gpu-check: export LIGHTNING_VOCAL_WEIGHTS = $(abspath $(WEIGHTS))
gpu-check: export LIGHTNING_VOCAL_REQUIRE_GPU = 1
gpu-check: export LIGHTNING_VOCAL_REQUIRE_DATA = 1
gpu-check:
	OMP_NUM_THREADS=2 $(PYTHON) -m pytest -q -n 8 -m gpu $$(grep -rlE 'mark\.gpu|kernel_device' tests --include 'test_*.py')
	$(if $(SWEEP),$(PYTHON) -m benchmarks.tiles --out $(REPORT))
	$(PYTHON) -m benchmarks.inference_gpu --out $(REPORT)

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
