# Each target does its own set-up. It needs only Python 3.11 or later and make, and no root.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test check format test-install test-model bench

demo: $(READY)
	$(BIN)/trouper demo

test: $(READY)
	$(BIN)/pytest -n 3 $(ARGS)

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(READY) .cache/langgraph/.ready .cache/agno/.ready
	$(BIN)/python benchmarks/compare.py $(ARGS)
	$(BIN)/python benchmarks/takeover.py

.cache/%/.ready: benchmarks/peers/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
