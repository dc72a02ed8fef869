PYTHON ?= python3
BIN := .venv/bin
PROCESSES ?= 2
PYTEST := -m pytest -q --numprocesses $(PROCESSES) --dist loadgroup --no-loadscope-reorder
TESTS ?=
INSTALL ?= $(BIN)/python -m pip install --quiet

# Or each of the tests' many processes would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

# For test-versions. Each Python is a path, or a version that uv finds or downloads. Ray has no newer one.
VERSIONS ?= .venv/versions
LOWEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.14
UV := $(VERSIONS)/uv/bin/uv

.PHONY: demo test test-versions test-lowest test-newest versions lint test-cluster bench bench-network soak mutants

demo: .venv/has-package
	$(BIN)/coded-exec run

test: .venv/has-test
	$(BIN)/python $(PYTEST) $(TESTS)

test-versions: test-lowest test-newest

# PYTHONPATH, so that several checkouts can share one VERSIONS folder.
test-lowest test-newest: test-%: $(VERSIONS)/%/installed
	PYTHONPATH='$(CURDIR)/src' $(VERSIONS)/$*/bin/python $(PYTEST) $(TESTS)

versions: $(VERSIONS)/lowest/installed $(VERSIONS)/newest/installed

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

# Needs what test-cluster does. Run nothing beside it.
bench-network: .venv/has-test
	$(BIN)/python benchmarks/network.py $(CASES)

soak: .venv/has-package
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/simulated_soak.py

mutants: .venv/has-test
	$(BIN)/python benchmarks/mutants.py

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/has-hosts: .venv/has-test cluster/requirements.txt
	$(INSTALL) --requirement cluster/requirements.txt
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

$(UV):
	$(PYTHON) -m venv $(VERSIONS)/uv
	$(VERSIONS)/uv/bin/python -m pip install --quiet uv

$(VERSIONS)/lowest/installed: WANTED := $(LOWEST_PYTHON)
$(VERSIONS)/lowest/installed: RESOLUTION := lowest-direct
$(VERSIONS)/newest/installed: WANTED := $(NEWEST_PYTHON)
$(VERSIONS)/newest/installed: RESOLUTION := highest
$(VERSIONS)/%/installed: pyproject.toml | $(UV)
	test -x $(@D)/bin/python || $(UV) venv --quiet --no-project --python $(WANTED) $(@D)
	$(UV) pip install --quiet --python $(@D) --upgrade --resolution $(RESOLUTION) --editable '.[test]'
	touch $@
