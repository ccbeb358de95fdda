PYTHON ?= python3
BIN := .venv/bin

# Environments outside CI. Each is built if it is missing; name one that exists to use it as it is.
LATEST ?= .venv-latest
FRAMEWORKS ?= .venv-frameworks

.PHONY: run test check-wheel test-latest record-trainers lint screenshots

run: .venv/.base
	$(BIN)/tracelens demo

# Tests start many interpreters, which share the bytecode.
unexport PYTHONDONTWRITEBYTECODE

# A file stays on one worker, which builds its fixtures once.
test: .venv/.dev
	$(MAKE) -j 2 lint check-wheel
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -q

check-wheel: .venv/.dev
	tests/check_wheel.sh $(BIN)/python

# What runs inside a training job, on torch 2.14.1 with torchtitan 0.4.0.
test-latest: $(LATEST)/bin/pytest
	PYTHONPATH=$(CURDIR) $(LATEST)/bin/python -m pytest -q tests/training tests/launch tests/whatif/test_memory_against_inductor.py

record-trainers: .venv/.dev $(LATEST)/bin/pytest $(FRAMEWORKS)/bin/accelerate
	$(BIN)/python -m fixtures.record_trainers --latest $(LATEST) --frameworks $(FRAMEWORKS)

screenshots: .venv/.base
	$(BIN)/python -m screenshots.regenerate

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

# Only the few modules that the tests import are worth compiling, and Python does that when they are first used.
# torchtitan comes without its dependencies, which include wandb. The dev extra lists those that it needs.
.venv/.dev: .venv/.base
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	$(BIN)/pip install -q --no-compile --no-deps torchtitan==0.3.0
	touch $@

# The file that each of these two rules names is installed last, so a build that fails is tried again.
.venv-latest/bin/pytest:
	$(PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install -q -e . torch==2.14.1 'datasets<4.8' einops grain==0.2.18 pillow 'pyarrow<26' \
		renderers==0.1.12 safetensors spmd_types==0.3.1 tensorboard tokenizers torch_checkpointing==0.1.1 torch_remat==0.2.2
	.venv-latest/bin/pip install -q --no-deps torchtitan==0.4.0 attn-gym==0.0.17
	.venv-latest/bin/pip install -q hypothesis pytest

.venv-frameworks/bin/accelerate:
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install -q torch==2.14.1 lightning==2.6.6 transformers==5.27.1
	.venv-frameworks/bin/pip install -q accelerate==1.16.0
