PYTHON ?= python3
VENV ?= .venv
# DALI has wheels for Linux only. Elsewhere its tests skip.
DALI := $(if $(filter Linux,$(shell uname -s)),dali-cuda13,tfrecord)
OLDEST := .venv-oldest

.PHONY: run test lint bench soak test-oldest

run: $(VENV)/.installed
	$(VENV)/bin/lit-prefetch $(ARGS)

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.installed-dev
	-$(VENV)/bin/pip install -q spdl
	$(VENV)/bin/python -m benchmarks $(ARGS)

soak: $(VENV)/.installed-dev
	$(VENV)/bin/python -m benchmarks.soak $(ARGS)

# make test-oldest PYTHON=python3.10
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -c .ci/oldest.txt -e ".[dev,tfrecord,$(DALI)]"
	$(OLDEST)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e ".[dev,tfrecord,$(DALI)]"
	touch $@ $(VENV)/.installed
