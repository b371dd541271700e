"""Expr, with which the enclave composes programs: each operator is one primitive, as in NumPy."""

import numpy as np
import pytest

import glovebox as gb
from glovebox.core.expr import Expr, constant, placeholder
from glovebox.core.lower import interpret, lower
from glovebox.core.program import program_of
from glovebox.core.secret import as_secret
from glovebox.core.types import FLOAT32, FLOAT64, INT32, TensorType
from glovebox.primitives.factorizations import logdet_inverse, solve
from glovebox.primitives.shape import zeros

X = np.arange(1, 25, dtype=FLOAT32).reshape(2, 3, 4)
EXPRESSIONS = [
    lambda x: (1 - x) * 2 + 3 / x - (-x) ** 2 // 3 + abs(2 * x) / 4 + (1 + x),
    lambda x: ((x > 3) & (x <= 20) | ~(x >= 2) | (x < 1)) == (x != 7),
    lambda x: (x @ x.mT).T,
    lambda x: x.reshape(6, 4).reshape((4, 6)).transpose((1, 0)),
    lambda x: x.sum(1) + x.sum((0, 1), keepdims=True).sum(0),
    lambda x: x.astype(INT32)[:1].sum(0),
    lambda x: x[..., None, ::-2],
    lambda x: x[None, 1:, ..., 5:],
    lambda x: x[::-1, :1][:, None],
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_operators_agree_with_numpy(expression):
    result = expression(x := placeholder(TensorType(X.shape, X.dtype)))
    program, constants = program_of([result], [x])
    assert type(result) is Expr
    np.testing.assert_array_equal(
        interpret(program, [X, *constants])[0], expression(X), strict=True
    )


def test_a_program_takes_all_its_placeholders_and_each_constant_once():
    x, unused = (placeholder(TensorType((2,), dtype)) for dtype in (FLOAT32, INT32))
    program, constants = program_of([x * 0 + 0, x.astype(INT32) + 0, x], [unused, x])
    assert [c.dtype for c in constants] == [FLOAT32, INT32]  # Equal bytes, in different types.
    assert (len(program.inputs), program.outputs[2]) == (4, 1)


def test_nothing_is_promoted_or_truncated():
    x = placeholder(TensorType((2,), INT32))
    with pytest.raises(gb.ShapeError, match="one dtype"):
        x + x.astype(FLOAT64)
    with pytest.raises(gb.ShapeError, match="does not fit int32"):
        x * 0.5
    with pytest.raises(TypeError, match="branch"):
        bool(x > 0)


def test_what_takes_secrets_gives_secrets():
    x = as_secret(X)
    assert type(constant(1, x)) is type(zeros(TensorType((3,), INT32), x)) is gb.Secret


@pytest.mark.parametrize("name", ["logdet_inverse", "solve"])
def test_a_matrix_primitive_has_the_gradient_of_its_function(name):
    a, b = as_secret(X[:, :, :3] / 50 + np.eye(3)), as_secret(X[0].astype(FLOAT64))
    if name == "solve":
        bare, wrapped = [solve(a, b)], [gb.linalg.solve(a, b)]
    else:
        bare, wrapped = [logdet_inverse(a)], gb.linalg.logdet_inverse(a)
    found, expected = (
        interpret(*lower(gb.grad(sum(gb.sum(y * y) for y in ys), [a, b]))) for ys in (bare, wrapped)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-12)
    assert found[0].any()
