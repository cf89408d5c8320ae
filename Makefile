# Each target sets up .venv by itself. Pass flags with ARGS, as in: make demo ARGS="--seed 1"
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PEERS_VENV ?= .venv-peers
PEERS_TORCH ?= torch==2.14.1 torchvision==0.29.1
OUT ?= out
BIN := $(VENV)/bin
BUILD := pyproject.toml setup.py constraints.txt Makefile $(wildcard src/sidegrad/_kernels/*.cpp src/sidegrad/_kernels/*.h)
IN_PARALLEL := -m pytest --numprocesses 2 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python $(IN_PARALLEL)

# Compiling only the modules that are imported halves the time to install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo recipe compress test test-all test-peers lint docs site bench cuda

demo: $(VENV)/.demo
	$(BIN)/python -m recipes digits $(ARGS)

recipe: $(VENV)/.demo
	$(BIN)/python -m recipes $(ARGS)

# timm brings torchvision, and so needs the larger environment.
compress: $(PEERS_VENV)/.installed
	$(PEERS_VENV)/bin/python -m recipes compress $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not exhaustive and not peers" $(ARGS)

test-all: test
	$(PYTEST) -m exhaustive $(ARGS)
	$(PYTEST) -m device --device gpu $(ARGS)

# It collects only the files that have such tests, since others import what it does not install.
test-peers: $(PEERS_VENV)/.installed
	OMP_NUM_THREADS=1 $(PEERS_VENV)/bin/python $(IN_PARALLEL) -m peers $$(grep -rl --include='*.py' mark.peers tests) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs serve --strict $(ARGS)

site: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --site-dir out/site

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/run.py $(ARGS)

# This one uses the Python at hand, and installs nothing.
cuda:
	$(PYTHON) benchmarks/gpu/run.py --out "$(OUT)" $(ARGS)

# One stamp for each extra of pyproject.toml.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(BUILD) | $(BIN)/pip
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt "$(TORCH)" --editable ".[$*]"
	touch $@

# These pin old versions of torch, or ask for packages that their layers do not use.
$(VENV)/.peers: $(VENV)/.dev
	$(BIN)/python -m pip install --no-deps biotorch memcnn revlib
	touch $@

$(PEERS_VENV)/.installed: $(BUILD)
	$(PYTHON) -m venv $(PEERS_VENV)
	$(PEERS_VENV)/bin/python -m pip install --no-compile --constraint constraints.txt $(PEERS_TORCH) --editable ".[peers]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
