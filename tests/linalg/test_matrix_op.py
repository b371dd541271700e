"""A user's own subclass gets ranks, batches, dtypes and threads from the base."""

import threading
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import glovebox as gb


class ProductAndTrace(gb.linalg.MatrixOp):
    def __init__(self, cost=1, meeting=None):
        self._cost, self._meeting, self.threads = cost, meeting, set()

    def output_shapes(self, a, b):
        if a != b[::-1]:
            raise gb.ShapeError("b must have the shape of a, transposed")
        return [(a[0], a[0]), ()]

    def cost(self, a, b):
        return self._cost

    def compute(self, a, b, out):
        if self._meeting and threading.get_ident() not in self.threads:
            self._meeting.wait(20)
        self.threads.add(threading.get_ident())
        np.matmul(np.asarray_chkfinite(a), b, out=out[0])
        out[1][...] = np.trace(out[0])

    def gradient(self, cotangents, outputs, inputs):
        (product, trace), (a, b) = cotangents, inputs
        g = trace[..., None, None] * np.eye(a.shape[-2]) if product is None else product
        return [g @ b.mT, a.mT @ g]


A = np.random.default_rng(0).normal(size=(5, 1, 2, 3)).astype(np.float32)
B = np.arange(24).reshape(4, 3, 2)


def test_batches_broadcast_and_dtypes_are_promoted():
    product, trace = ProductAndTrace()(A, B)
    assert_allclose(product, A @ B, strict=True)
    assert_allclose(trace, np.trace(A @ B, 0, -2, -1), strict=True)
    assert ProductAndTrace()(A[0, 0], A[0, 0].T)[1].dtype == np.float32


def test_it_differentiates_under_the_tape():
    b = tf.Variable(B, dtype=tf.float64)
    with tf.GradientTape(persistent=True) as tape:
        product, trace = ProductAndTrace()(A, b)
        ours = tf.reduce_sum(product**2) + tf.reduce_sum(trace)
        plain = tf.constant(A, tf.float64) @ b
        theirs = tf.reduce_sum(plain**2) + tf.reduce_sum(tf.linalg.trace(plain))
    assert_allclose(tape.gradient(ours, b), tape.gradient(theirs, b))


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [((A, B[0, 0]), "it takes matrices"), ((A, A), "transposed"), ((A[:, 0], B), "broadcast")],
)
def test_mistakes_name_the_op_and_the_shapes(inputs, complaint):
    with pytest.raises(gb.ShapeError, match=rf"ProductAndTrace\(float32 \(5, .*{complaint}"):
        ProductAndTrace()(*inputs)


def test_no_python_reaches_the_enclave(box):
    with pytest.raises(gb.UnsupportedError, match="runs no code of the host's"):
        ProductAndTrace()(box.encrypt(A), B)


def test_threads_follow_the_cost_and_the_one_setting():
    with threadpool_limits(2):
        (small := ProductAndTrace())(A, B)
        large = ProductAndTrace(10**9, threading.Barrier(2))
        assert_array_equal(large(A, B)[0], small(A, B)[0])
    with threadpool_limits(1):
        (limited := ProductAndTrace(10**9))(A, B)
    assert small.threads == limited.threads == {threading.get_ident()}
    assert len(large.threads) == 2


def test_an_error_on_any_thread_reaches_the_caller():
    with threadpool_limits(2), pytest.raises(ValueError, match="infs or NaNs"):
        ProductAndTrace(10**9)(np.concatenate([A, A[:1] * np.nan]), B)


def test_a_broadcast_matrix_is_not_copied_once_for_each_use():
    a, b = np.eye(100) * 2, np.random.default_rng(0).normal(size=(40, 50, 100, 1))
    tracemalloc.start()
    try:
        with threadpool_limits(2):
            x = gb.linalg.solve(a, b)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_array_equal(x, b / 2)
    assert peak < 2000 * a.nbytes / 10


@pytest.mark.parametrize(
    ("method", "mistake", "complaint"),
    [
        ("compute", lambda a, b, out: a @ b, "must fill"),
        ("compute", lambda a, b, out: a.fill(0), "read-only"),
        ("output_shapes", lambda a, b: (2, 2), "list of shapes"),
    ],
)
def test_a_subclasss_mistakes_are_named(method, mistake, complaint):
    setattr(op := ProductAndTrace(), method, mistake)
    with pytest.raises(ValueError, match=complaint):
        op(a := np.eye(2), a)
    assert a.flags.writeable
