PYTHON ?= python3
TORCH := torch==2.13.0
# sentence-transformers 6 needs transformers 5, and PEFT 0.18 cannot build a LoRA layer beside this torchao.
CURRENT := transformers==5.27.1 peft==0.22.0 trl==1.20.0 sentence-transformers==6.3.0 torchao==0.18.0
OLDER := transformers==4.57.6 peft==0.18.1 trl==0.25.1
STAGE ?= 3
BIN := .venv/bin
PYTEST := -m pytest -n 2 --dist worksteal

.PHONY: demo test lint test-older test-hub test-compiled test-gpu sweep sweep-architectures sweep-differential bench

# Two ranks, or one where there is exactly one GPU.
demo: .venv/ready
	@PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $$($(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)") \
		examples/demo.py --stage $(STAGE) $(if $(MODEL),--model $(MODEL))

test: lint
	$(BIN)/python $(PYTEST)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What touches transformers, on the 4.57 line.
test-older: .venv-older/ready
	.venv-older/bin/python $(PYTEST) tests/layouts tests/hooks tests/cli

test-hub: .venv/ready
	$(BIN)/python -m pytest -m hub

# DeepSpeed looks for ninja on the path.
test-compiled: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest -m compiled

test-gpu: .venv/ready
	TIEDSAVE_GPU=1 $(BIN)/python -m pytest -m gpu

# Each runs even if the other fails.
sweep:
	$(MAKE) --keep-going sweep-architectures sweep-differential ONLY=

# ONLY takes class names.
sweep-architectures: .venv/ready
	$(BIN)/python -m tests.sweep $(ONLY)

# ONLY takes patterns such as peft/*/zero3, and the sweep's flags.
sweep-differential: .venv/sweep-ready
	set -f; $(BIN)/python -m tests.differential $(ONLY)

bench: .venv/ready
	$(BIN)/python -m benchmarks

# pip installs torch first and alone: as a dependency of something else, it could bring gigabytes of CUDA.
define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/pip install --quiet --upgrade setuptools wheel numpy
	$(@D)/bin/pip install --quiet $(TORCH) $(1) -r requirements-dev.txt -e .
	touch $@
endef

.venv/ready: Makefile setup.cfg requirements-dev.txt
	$(call install,$(CURRENT))

.venv/sweep-ready: .venv/ready tests/differential/requirements.txt
	$(BIN)/pip install --quiet $(TORCH) $(CURRENT) -r tests/differential/requirements.txt
	touch $@

.venv-older/ready: Makefile setup.cfg requirements-dev.txt
	$(call install,$(OLDER))
