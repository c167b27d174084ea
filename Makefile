PYTHON ?= python3
# The major version of TransformerLens. Each has an environment of its own.
LENS ?= 3
VENV := $(if $(filter 3,$(LENS)),.venv,.venv-lens$(LENS))
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Editors, mypy and import-linter follow these links to see the tree that a wheel has.
LINKS := mixlens/interp mixlens/models mixlens/tasks
# Tests run one process for each core, so each gets one thread.
PYTEST := OMP_NUM_THREADS=1 MPLBACKEND=agg $(BIN)/pytest -q -n 2

.PHONY: demo install test test-slow test-readme lint bench docs

demo: $(READY)
	$(BIN)/mixlens study markov --out out/markov

install: $(READY) $(LINKS)

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

test-readme: demo
	$(BIN)/python tests/run_readme.py

lint: $(READY) $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

docs: $(READY) $(LINKS)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[docs]'
	$(BIN)/mkdocs build --strict

$(LINKS):
	ln -s ../$(@F) $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]' 'transformer-lens==$(LENS).*'
	$(BIN)/python -m compileall -q mixlens interp models tasks
	touch $@
