PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint screenshots

run: .venv/.base
	$(BIN)/tracelens demo

test: lint
	$(BIN)/pytest -n 2 -q
	tests/check_wheel.sh $(BIN)/python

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

# torchtitan comes without its dependencies, which include wandb. The dev extra lists those that it needs.
.venv/.dev: .venv/.base
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q --no-deps torchtitan==0.3.0
	touch $@
