PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
# One more than the cores, because many tests wait for a process.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)

.PHONY: install demo test pytest lint coverage

install: .venv/.installed

.venv/.installed: pyproject.toml uv.lock
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install --quiet uv; }
	UV_PROJECT_ENVIRONMENT=.venv $(BIN)/uv sync --frozen --inexact --quiet
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy client/src
	$(BIN)/lint-imports

# In parallel, because mypy uses one core.
test: install
	$(MAKE) --no-print-directory --jobs=2 lint pytest

# With no bytecode, each command that a test starts would compile the whole product again.
pytest: export PYTHONDONTWRITEBYTECODE =
pytest: install
	EVALWORKS_DATABASE_URL=sqlite://:memory: $(BIN)/python manage.py makemigrations --check --dry-run
	@# Writes the bytecode once. Otherwise every worker would compile the same modules.
	output=$$($(BIN)/pytest -qq --collect-only) || { echo "$$output"; exit 1; }
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal
	EVALWORKS_TEST_DATABASE=postgres $(BIN)/pytest -q -n $(WORKERS) --dist worksteal

coverage: export PYTHONDONTWRITEBYTECODE =
coverage: install
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -q -n $(WORKERS) --dist worksteal
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# Exit codes 1 and 3 are what some of the examples are there to show.
demo: export EVALWORKS_HOME = $(CURDIR)/.evalworks/demo
demo: export EVALWORKS_DATABASE_URL =
demo: export EVALWORKS_BROKER_URL =
demo: install
	@for suite in examples/*/suite.yaml; do \
		$(BIN)/evalworks run $$suite; test $$? -ne 2 || exit 2; echo; \
	done
	$(BIN)/evalworks serve --port $(PORT)
