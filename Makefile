# Each target does its own set-up. It needs only Python 3.11 or later and make, and no root.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test check format test-heavy test-install test-model chaos chaos-short bench bench-backlog bench-budgets bench-sessions bench-workflows

demo: $(READY)
	$(BIN)/trouper demo

test: $(READY)
	$(BIN)/pytest -n 3 $(ARGS)

test-heavy: $(READY)
	$(BIN)/pytest -n 3 -m heavy $(ARGS)

test-install: $(READY)
	$(BIN)/pytest -n 2 -m install

test-model: $(READY)
	$(BIN)/pytest -m real_model --model-url '$(URL)' --model-name '$(MODEL)'

chaos: $(READY)
	$(BIN)/python -m tests.chaos $(ARGS)

# Six kinds of fault once each, and then the proof that the checker can fail.
chaos-short: $(READY)
	$(BIN)/python -m tests.chaos --seed 1 --runs 720 --faults 6 $(ARGS)
	$(BIN)/python -m tests.chaos --seed 1 --runs 200 --faults 2 --only worker_freeze --no-fence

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

bench-backlog: $(READY)
	$(BIN)/python benchmarks/backlog.py $(ARGS)

bench-budgets: $(READY)
	$(BIN)/python benchmarks/budgets.py

bench-sessions: $(READY)
	$(BIN)/python benchmarks/resume.py
	$(BIN)/python benchmarks/state_mode.py

bench-workflows: $(READY)
	$(BIN)/python benchmarks/workflows.py

.cache/%/.ready: benchmarks/peers/%.txt
	scripts/new-venv $(PYTHON) $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(READY): pyproject.toml constraints.txt
	scripts/new-venv $(PYTHON) $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
