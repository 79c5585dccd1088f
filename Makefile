PYTHON ?= python3
# Which torch to install, for example TORCH=torch==2.11.0. By default, the newest that is supported.
TORCH ?=
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-lowest test-oldest lint gpu-kit gpu-check

demo: $(VENV)/.package
	$(BIN)/lightning-vocal demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

# Lightning 2.3, and every other direct dependency but torch at its lower bound. test-oldest adds torch.
LOWEST_TESTS ?= tests/audio tests/callbacks tests/compat tests/gan tests/strategies tests/cli
test-lowest test-oldest: test-%: $(VENV)/%/.installed
	OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(VENV)/$*/bin/python -m pytest -p xdist -p pytest_timeout -n 2 --dist loadfile $(LOWEST_TESTS)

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

# ESPnet is only an oracle for the tests. Its dependencies would replace torch, and Audiobox's add torchaudio.
$(VENV)/.dev: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps espnet==202511 audiobox_aesthetics
	touch $@

# These hold only the old versions, and find all else in the main environment.
SITE := -c 'import site; print(site.getsitepackages()[0])'
.PRECIOUS: $(VENV)/%/.installed
$(VENV)/%/.installed: $(VENV)/.dev .ci/lower_bounds.py
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/main.pth"
	$(BIN)/python .ci/lower_bounds.py $(if $(filter lowest,$*),torch) > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts --requirement $(@D)/requirements.txt --editable .
	touch $@
