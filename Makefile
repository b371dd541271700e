PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint format benchmark

demo: $(VENV)/demo.installed
	$(BIN)/glovebox demo

# The tests start hundreds of enclaves, and without cached bytecode each would compile the package.
# BLAS's idle threads would spin on the cores that other tests need.
test: $(VENV)/dev.installed
	PYTHONDONTWRITEBYTECODE= OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/dev.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

benchmark: $(VENV)/demo.installed
	$(BIN)/python benchmarks/run.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Glovebox needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The stem names the extra to install. The tests compile only the modules that they import.
$(VENV)/%.installed: pyproject.toml CMakeLists.txt $(wildcard native/*.* native/*/*.*) | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(BIN)/pip install --quiet $(if $(filter dev,$*),--no-compile) --editable '.[$*]'
	@touch $@
