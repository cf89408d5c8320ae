# Each target sets up .venv by itself. Pass flags with ARGS, as in: make demo ARGS="--seed 1"
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/contrastive.py
	$(BIN)/python benchmarks/step.py

# One stamp for each extra of pyproject.toml.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/python -m pip install "$(TORCH)" --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
