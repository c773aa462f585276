PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: run test lint

run: .venv/.app
	$(BIN)/foolscope

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.app: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: .venv/.app requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
