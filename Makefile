PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
GPU_PYTHON ?= $(BIN)/python

.PHONY: demo test lint install gpu soak

demo: $(INSTALLED)
	$(BIN)/transformer train demo
	$(BIN)/transformer evaluate runs/demo
	$(BIN)/transformer translate runs/demo "The old dog gives a child the red ball because the cat sleeps."

test: $(INSTALLED)
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# GPU_PYTHON=python3 uses a CUDA image's own packages, and installs nothing. GPU_FLAGS are those of the script.
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(INSTALLED))
	$(GPU_PYTHON) scripts/bench/gpu.py $(GPU_FLAGS)

soak: $(INSTALLED)
	$(BIN)/python scripts/checks/soak.py

install: $(INSTALLED)

# Without --clear, venv would keep the links to the earlier Python.
.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,server]"
	touch $@
