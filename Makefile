PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-cluster bench soak

demo: .venv/has-package
	$(BIN)/coded-exec run

test: .venv/has-test
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root and a few system packages: see docs/deploying.md.
test-cluster: .venv/has-hosts
	$(BIN)/python -m pytest -q tests/deploy -m hosts

bench: .venv/has-bench
	$(BIN)/python benchmarks/run.py

soak: .venv/has-package
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/simulated_soak.py

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-hosts: .venv/has-test cluster/requirements.txt
	$(BIN)/python -m pip install --quiet --requirement cluster/requirements.txt
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
