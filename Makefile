PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick quick-tests quick-ops quick-leaks lint format benchmark

# The tests start hundreds of enclaves, and without cached bytecode each would compile the package.
# BLAS's idle threads would spin on the cores that other tests need.
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest

demo: $(VENV)/demo.installed
	$(BIN)/glovebox demo

test: $(VENV)/dev.installed
	$(PYTEST) --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: $(VENV)/dev.installed
	@$(MAKE) --no-print-directory --jobs 2 --output-sync lint quick-tests quick-ops quick-leaks

# None of these imports TensorFlow.
QUICK_TESTS := \
	tests/cli/test_owner_commands.py \
	tests/enclave/test_budgets.py \
	tests/enclave/test_checks.py \
	tests/enclave/test_dishonest_host.py \
	tests/enclave/test_planner.py::test_a_planned_run_equals_an_unplanned_one \
	tests/enclave/test_policy.py \
	tests/enclave/test_records.py \
	tests/enclave/test_trusted_core.py \
	tests/frame \
	tests/private/test_enforcement.py \
	tests/rows/test_aggregate.py \
	tests/rows/test_rowwise.py \
	tests/sealed \
	tests/test_manual.py \
	tests/test_structure.py \
	tests/training

quick-tests: $(VENV)/dev.installed
	$(PYTEST) --quiet $(QUICK_TESTS)

# A few different ops. TensorFlow is the reference for their gradients.
OPS := multiply matmul sum gather reshape
OP_TESTS := tests/ops/test_registry.py tests/ops/test_row_rules.py tests/private/test_batching.py

quick-ops: $(VENV)/dev.installed
	$(PYTEST) --quiet $(OP_TESTS) -k '$(subst ] [,] or [,$(OPS:%=[%]))'

# Every session is compared whole. Too few are played for the checks of their coverage.
quick-leaks: $(VENV)/dev.installed
	GLOVEBOX_SESSIONS=0:20 $(PYTEST) --quiet tests/leaks/test_two_worlds.py -k 'honest_or_not[run]'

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
