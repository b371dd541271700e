"""Where an op says that it keeps rows apart, any rows of its inputs give those of its result."""

import kernel_cases
import numpy as np
import pytest

from glovebox.core.lower import interpret, lower
from glovebox.core.op import OPS, Op
from glovebox.core.secret import constant, node_of
from glovebox.core.types import FLOAT64, TensorType
from glovebox.primitives.families import AlongAxis
from glovebox.rows import row_rules

MATRICES = [((4,), 3, 2), ((2, 3), 2, 1)]


def value(secret):
    return interpret(*lower([secret]))[0]


def take_rows(x, axis, count, rows):
    """An axis may hold several entries of each of its `count` rows."""
    return x.take(np.arange(x.shape[axis]).reshape(count, -1)[rows].ravel(), axis)


def check_rule(op, inputs, axis, count, random):
    """Whether the op has a rule for these rows. Raises if the rule is wrong."""
    node = node_of(result := op(*map(constant, inputs)))
    rows, parts = random.integers(0, count, count + 1), []
    if (chosen := row_rules.selection(node, axis, count)) is not None:
        parts.append([inputs[0].take(row_rules.as_array(chosen)[rows], axis)])
    if (axes := row_rules.input_axes(node, axis, count)) is not None:
        pairs = zip(inputs, axes, strict=True)
        parts.append([x if at is None else take_rows(x, at, count, rows) for x, at in pairs])
    expected = take_rows(value(result), axis, count, rows)
    for own in parts:
        found = row_rules.apply(node, axis, expected.shape[axis], list(map(constant, own)))
        np.testing.assert_allclose(value(found), expected, 1e-5, 1e-5, strict=True)
    return bool(parts)


def calls(name):
    yield from kernel_cases.calls(name, 6, 15, MATRICES)
    if name == "slice_add":  # Only a window that takes an axis whole keeps its rows apart.
        base, update = (TensorType(shape, FLOAT64) for shape in [(6, 5), (6, 2)])
        yield OPS[name]((0, 1), (1, 2)), [base, update], base


def rules_checked(name):
    random, checked = np.random.default_rng(0), 0
    for op, types, out in calls(name):
        inputs = [kernel_cases.ordinary(x, random, name) for x in types]
        for axis, size in enumerate(out.shape):
            for count in {count for count in (size, 2, 3) if size and size % count == 0}:
                checked += check_rule(op, inputs, axis, count, random)
    return checked


@pytest.mark.parametrize("name", sorted(OPS))
def test_some_rows_of_the_inputs_give_those_rows_of_the_result(name):
    op, types, _ = next(calls(name))
    # Several outputs of a matrix op lie in one flat tensor, which has no axis for the rows.
    packed = name in kernel_cases.MATRIX_OPS and len(op.output_types(types)[1]) > 1
    mixes = packed or OPS[name].row_axes is Op.row_axes
    assert rules_checked(name) or mixes, f"no call of {name} meets its row rule"


def test_a_lookup_at_plain_indices_is_a_selection():
    table, ids = np.arange(12.0).reshape(4, 3), np.array([3, 0, 3])
    assert row_rules.selection(node_of(constant(table)[ids]), 0, 3).tolist() == [3, 0, 3]
    assert check_rule(OPS["gather"](), [table, ids], 0, 3, np.random.default_rng(0))
    outside = OPS["gather"]()(constant(table), constant(ids + 1))
    assert row_rules.selection(node_of(outside), 0, 3) is None


def test_an_op_without_a_rule_mixes_rows():
    class WithoutRule(Op):
        def infer(self, x):
            return x

    node = node_of(WithoutRule()(constant(np.zeros((3, 2)))))
    assert (row_rules.input_axes(node, 0, 3), row_rules.selection(node, 0, 3)) == (None, None)


def test_a_rule_that_claims_too_much_would_be_caught(monkeypatch):
    monkeypatch.setattr(AlongAxis, "row_axes", lambda self, axis, *others: [axis])
    with pytest.raises(AssertionError, match="Not equal"):
        rules_checked("cumsum")
