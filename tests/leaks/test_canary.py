"""A result without a label is the same, to the bit, whatever the enclave computed before."""

import numpy as np
import pytest
from kernel_cases import MATRIX_OPS
from leaks import canary_cases
from leaks.canary_run import CORES, differences
from planning import TARGETS

from glovebox.core.op import OPS

BEST, *OTHERS = TARGETS


@pytest.mark.parametrize("core", [BEST, "none"])
def test_no_op_shows_what_a_table_left_behind(owner, core):
    cases = [*canary_cases.of_ops(OPS, np.random.default_rng(0)), *canary_cases.fused()]
    if core != "none":
        cases += canary_cases.around_lapack()
    assert {op.name for case in cases for op, _ in case.program.instructions} == set(OPS)
    assert list(differences(CORES[core], cases, owner)) == []


@pytest.mark.parametrize("core", OTHERS)
def test_nor_do_the_kernels_of_the_other_instruction_sets(owner, core):
    cases = [*canary_cases.of_ops(MATRIX_OPS), *canary_cases.fused()]
    assert list(differences(CORES[core], cases, owner, seed=1)) == []


# Only values with a label get these kernels, so the server is made to use them for all.
GUARDS_MATRICES = """
import glovebox.enclave
from glovebox.primitives.factorizations import _Square
_Square.guarded = True
"""


@pytest.mark.parametrize("core", TARGETS)
def test_nor_do_the_constant_time_kernels_of_matrices(owner, core):
    cases = canary_cases.of_ops(MATRIX_OPS)
    assert list(differences(CORES[core] + GUARDS_MATRICES, cases, owner, seed=2)) == []


GUARDS_ALL = """
from glovebox.enclave import planner, runs
runs.plan = lambda program, *rest: planner.plan(program, *rest[:3], range(len(program.inputs)))
"""


@pytest.mark.parametrize("core", TARGETS)
def test_nor_do_the_oblivious_sorts_lookups_and_products(owner, core):
    cases = [*canary_cases.of_ops(["argsort", "sort", "gather", "scatter_add"])]
    cases += canary_cases.of_ops(["tree_histogram", "tree_leaves"], np.random.default_rng(0))
    cases += canary_cases.tallies()
    cases += canary_cases.of_op("matmul", np.random.default_rng(0))
    cases += [case for case in canary_cases.fused() if "lookup" in case.name]
    assert list(differences(CORES[core] + GUARDS_ALL, cases, owner, seed=3)) == []


@pytest.mark.parametrize("core", TARGETS)
def test_nor_do_the_opcodes_that_only_guarded_values_get(owner, core):
    cases = canary_cases.of_ops(["sin", "cos", "power", "floor_divide", "remainder"])
    assert list(differences(CORES[core] + GUARDS_ALL, cases, owner, seed=3)) == []


def test_an_op_without_cases_fails_the_canary(monkeypatch):
    monkeypatch.setitem(OPS, "new", OPS["where"])
    monkeypatch.setitem(canary_cases.kernel_cases.KERNELS, "new", OPS["where"])
    with pytest.raises(AssertionError, match="add a case for new"):
        list(canary_cases.of_op("new"))


SKIPS_ONE = """
import numpy as np, glovebox.enclave
from glovebox.core.op import OPS
OPS["sin"].kernel = staticmethod(lambda x, out: np.sin(x.ravel()[:-1], out=out.reshape(-1)[:-1]))
"""


def test_the_canary_notices_one_element_that_a_kernel_did_not_write(owner):
    found = list(differences(SKIPS_ONE, canary_cases.of_ops(["sin", "cos"]), owner))
    assert {case.split("(")[0] for case in found} == {"sin"}
