PYTHON ?= python3
TORCH := torch==2.13.0
# These stay out of the older stacks. sentence-transformers 6 needs transformers 5, diffusers a huggingface_hub that
# transformers 4 refuses, and PEFT 0.18 cannot build a LoRA layer beside this torchao.
CURRENT := transformers==5.27.1 peft==0.22.0 trl==1.20.0 sentence-transformers==6.3.0 torchao==0.18.0 \
	diffusers==0.43.0
STAGE ?= 3
BIN := .venv/bin
WORKERS = 2
PYTEST = -m pytest -n $(WORKERS) --dist worksteal
# A -m on the command line replaces the one in pyproject.toml.
DEFAULT_TESTS := not hub and not compiled and not sweep and not frameworks
# Without cached bytecode, every process that a test starts compiles the package again.
unexport PYTHONDONTWRITEBYTECODE
WITH_S3 := PATH="$(CURDIR)/.venv-s3/bin:$(CURDIR)/.venv-s3/sbin:$$PATH" TIEDSAVE_MINIO=1
ONLY_IN_TEST_S3 := $(addprefix tests/buckets/test_,aws.py faults.py traffic.py training.py)
STACKS := oldest older middle newest
STACK ?= oldest
FRAMEWORKS ?= trl llamafactory swift axolotl
# What depends most on the libraries' versions: the engines, resuming and Trainer.
STACK_TESTS := tests/compat tests/engines tests/hooks/test_deepspeed.py \
	$(addprefix tests/hooks/test_trainer,.py _around.py _data.py _resuming.py) \
	$(addprefix tests/training/,test_checkpointer.py test_front_ends.py test_lineage.py data/test_data.py) \
	$(addprefix tests/training/,resume/test_from_stock.py resume/test_resume.py resume/test_split_resume.py) \
	tests/training/resume/test_engines_files.py \
	tests/training/state/test_stateful.py

.PHONY: demo quick test slowest lint test-launch test-stack test-stacks test-frameworks test-trainers test-s3 test-azure test-hub \
	test-compiled test-gpu sweep sweep-architectures sweep-differential sweep-parallel sweep-loops \
	sweep-preemption sweep-engines bench

# Two ranks, or one where there is exactly one GPU.
demo: .venv/ready
	@PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $$($(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)") \
		examples/demo.py --stage $(STAGE) $(if $(MODEL),--model $(MODEL))

# The tests that start no process, and one save, fault and resume for each engine and front end.
quick: lint
	$(BIN)/python $(PYTEST) -m "$(DEFAULT_TESTS) and not launch and (smoke or not processes)"

# A third worker keeps two cores busy while other tests wait for a timeout or the disk.
test: WORKERS = 3
test: lint
	$(BIN)/python $(PYTEST) -m "$(DEFAULT_TESTS) and not launch" $(ONLY_IN_TEST_S3:%=--ignore %) --junitxml build/durations.xml

# The files and tests that took longest in the last `make test`.
slowest: .venv/ready
	@$(BIN)/python -m tests.slowest build/durations.xml

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Real launchers, and installing the package.
test-launch: .venv/ready
	$(BIN)/python $(PYTEST) -m "$(DEFAULT_TESTS) and launch"

# Also resumes that stack's checkpoints on the development one, and the reverse.
test-stack: .venv/ready .venv-$(STACK)/ready
	.venv-$(STACK)/bin/python $(PYTEST) $(STACK_TESTS)
	TIEDSAVE_OTHER_PYTHON=.venv-$(STACK)/bin/python $(BIN)/python -m pytest tests/launch/test_stacks.py

# Every stack runs, even if one fails.
test-stacks: .venv/ready
	failed=; $(BIN)/python $(PYTEST) $(STACK_TESTS) || failed=development; \
	for stack in $(STACKS); do $(MAKE) test-stack STACK=$$stack || failed="$$failed $$stack"; done; \
	if [ -n "$$failed" ]; then echo "Failed on: $$failed"; exit 1; fi

# The stacks that users drive from a YAML file, each in an environment of its own.
test-frameworks: .venv/ready $(FRAMEWORKS:%=.venv-%/ready)
	$(BIN)/python $(PYTEST) -m frameworks $(FRAMEWORKS:%=tests/frameworks/test_%.py)

# The tests of other trainers' files, which verl and torchtitan now write with their own code.
test-trainers: .venv/ready .venv-trainers/ready
	PYTHONPATH="$(CURDIR)/.venv-trainers" TIEDSAVE_TRAINERS=1 $(BIN)/python $(PYTEST) -m "not hub" tests/foreign

# The bucket tests against MinIO, with those that need a real server, several nodes or a FUSE mount.
test-s3: .venv/ready .venv-s3/ready
	$(WITH_S3) $(BIN)/python $(PYTEST) tests/buckets

test-azure: .venv-azure/ready
	PATH="$(CURDIR)/.venv-azure/node_modules/.bin:$$PATH" $(BIN)/python -m pytest tests/buckets/test_azure.py

test-hub: .venv/ready
	$(BIN)/python -m pytest -m hub

# DeepSpeed looks for ninja on the path.
test-compiled: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest -m compiled

# In the environment of PYTHON as it stands: it installs nothing, and needs no network.
test-gpu:
	TIEDSAVE_GPU=1 $(PYTHON) -m pytest -m gpu tests/transfer
	TIEDSAVE_GPU=1 $(PYTHON) -m benchmarks --quick

# Each runs even if another fails.
sweep:
	$(MAKE) --keep-going sweep-architectures sweep-differential sweep-parallel sweep-loops sweep-preemption \
		sweep-engines ONLY=

# ONLY takes class names.
sweep-architectures: .venv/ready
	$(BIN)/python -m tests.sweep $(ONLY)

# ONLY takes patterns such as peft/*/zero3, and the sweep's flags.
sweep-differential: .venv/sweep-ready
	set -f; $(BIN)/python -m tests.differential $(ONLY)

# ONLY takes class names.
sweep-parallel: .venv/ready
	$(BIN)/python -m tests.sweep.parallel $(ONLY)

# ONLY takes the sweep's flags, such as --seed 7.
sweep-loops: .venv/ready
	$(BIN)/python -m tests.loops $(ONLY)

# Twenty signals for each engine and front end.
sweep-preemption: .venv/ready
	$(BIN)/python -m pytest -m sweep tests/launch/test_preemption.py

# The cases that `make test` leaves out, to stay short.
sweep-engines: .venv/ready
	$(BIN)/python $(PYTEST) -m sweep --ignore tests/launch/test_preemption.py

bench: .venv/ready .venv-s3/ready
	$(WITH_S3) $(BIN)/python -m benchmarks

# pip installs torch first and alone: as a dependency of something else, it could bring gigabytes of CUDA.
.venv/ready: Makefile setup.cfg requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --upgrade setuptools wheel numpy
	$(BIN)/pip install --quiet $(TORCH) $(CURRENT) -r requirements-dev.txt -e .
	touch $@

.venv/sweep-ready: .venv/ready tests/differential/requirements.txt
	$(BIN)/pip install --quiet $(TORCH) $(CURRENT) -r tests/differential/requirements.txt
	touch $@

.venv-s3/ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge minio-server rclone s3fs-fuse
	touch $@

# Beside the development environment. Their pins of torch and transformers do not matter to their checkpoints.
.venv-trainers/ready: .venv/ready stacks/trainers.txt
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) -r stacks/trainers.txt
	touch $@

.venv-azure/ready: .venv/ready
	npm install --silent --prefix $(@D) azurite@3.37.0
	$(BIN)/pip install --quiet azure-storage-blob
	touch $@

.venv-%/ready: stacks/%.txt stacks/build.sh stacks/tools.txt setup.cfg
	stacks/build.sh $* $(@D)
	touch $@
