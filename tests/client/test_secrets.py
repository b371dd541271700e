"""Laziness, snapshots, long chains and the enclave's memory."""

import gc
import sys

import numpy as np
import psutil
import pytest
from support import eventually, record_requests

import glovebox as gb


def test_operators_only_record_and_a_result_is_one_round_trip(box, monkeypatch):
    x = box.encrypt(np.ones((2, 2)))
    requests = record_requests(box, monkeypatch)
    y = gb.tanh(x @ x + 1).sum()
    results = {"y": y, "more": (gb.grad(y, x), "as it is", None)}
    assert requests == []
    found = box.decrypt(results)
    assert len(requests) == 1
    assert found["y"] == pytest.approx(4 * np.tanh(3))
    assert found["more"][1:] == ("as it is", None)


def test_a_program_is_sent_once_whatever_its_plain_operands(box, monkeypatch):
    x = box.encrypt(np.ones(17))
    requests = record_requests(box, monkeypatch)
    assert [box.decrypt(gb.sum(x * scale)) for scale in (2.0, 3.0)] == [34, 51]
    assert ["define" in request for request in requests] == [True, False]


def test_operands_are_snapshots(box):
    values = np.ones(3)
    x, y = box.encrypt(values), box.encrypt(0) + values
    values[:] = 9
    assert box.decrypt(x + y).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("given", "dtype"),
    [("uint8", "int32"), ("uint32", "int64"), ("float16", "float32"), (">f8", "float64")],
)
def test_other_dtypes_are_widened_without_loss(box, given, dtype):
    values = np.array([[1, 200], [3, 4]], given).T
    np.testing.assert_array_equal(
        box.decrypt(box.encrypt(values)), values.astype(dtype), strict=True
    )


def test_too_many_axes_are_refused_and_the_connection_lives(remote, tmp_path):
    deep, x = np.ones((1,) * 32 + (2,)), remote.encrypt(np.arange(2.0))
    for attempt in (
        lambda: remote.encrypt(deep),
        lambda: remote.encrypt(deep.tolist()),
        lambda: remote.encrypt(np.broadcast_to(1.0, deep.shape)),
        lambda: remote.decrypt(x + gb.sum(deep)),
        lambda: remote.decrypt(x + gb.reshape(deep, -1)),
        lambda: remote.export({"deep": deep}, tmp_path / "deep.sealed"),
    ):
        with pytest.raises(gb.ShapeError, match=r"at most 32 axes, not 33.*reshape"):
            attempt()
    np.testing.assert_array_equal(remote.decrypt(x + remote.encrypt(deep[0])), deep[0] + [0, 1])


def test_secrets_of_two_enclaves_do_not_mix(box, remote):
    with pytest.raises(gb.EnclaveError, match="different Enclave"):
        box.encrypt(1) + remote.encrypt(1)
    with pytest.raises(gb.EnclaveError, match="another Enclave"):
        remote.decrypt(box.encrypt(1))


def test_gradients_flow_through_compute_even_after_its_values_are_dropped(box):
    x = y = box.encrypt(2.0)
    for _ in range(3):
        y = box.compute(y * x)
    assert box.decrypt([y, gb.grad(y, x)]) == [16, 32]
    assert box.decrypt(gb.grad(box.compute(gb.stop_gradient(y)) * x, x)) == 16


def test_a_computed_value_is_not_computed_again(box, monkeypatch):
    y = box.compute(gb.exp(box.encrypt(np.zeros(19))))
    requests = record_requests(box, monkeypatch)
    assert box.decrypt(-y).sum() == -19
    assert [name for name, *_ in requests[0]["define"][1]] == ["negative"]


def test_a_chain_far_deeper_than_the_stack(box):
    x = y = box.encrypt(1.0)
    for step in range(30_000):
        y = y + x * step
    total = 1 + sum(range(30_000))
    assert box.decrypt([y, gb.grad(y, x)]) == [total, total]


def python_steps(work):
    """How many lines of Python `work` runs: its cost, with no clock involved."""
    count = 0

    def tracer(frame, event, arg):
        nonlocal count
        count += 1
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


def lazy_chain(box, length):
    x = y = box.encrypt(1.0)
    for _ in range(length):
        y = gb.tanh(y) + y
    box.decrypt(gb.grad(y, x))


def descent(box, length):
    w = box.encrypt(1.0)
    for _ in range(length // 4):
        w = box.compute(w - 0.1 * gb.grad(w * w, w))
        box.decrypt(w)


@pytest.mark.parametrize("work", [lazy_chain, descent])
def test_the_hosts_work_is_linear_in_the_length_of_a_chain(box, work):
    short, long = (python_steps(lambda n=n: work(box, n)) for n in (100, 800))
    assert long < 9 * short


def test_a_dropped_secret_frees_its_memory_in_the_enclave():
    with gb.Enclave() as box:
        process, size = psutil.Process(box._child.process.pid), 48 << 20
        idle = process.memory_info().rss

        def held():
            return round((process.memory_info().rss - idle) / size)

        x = box.encrypt(np.ones(size, bool))
        y = box.compute(~x)
        assert eventually(lambda: held() == 2)
        for _ in range(5):
            y = box.compute(~y)
        lazy = gb.all(x)
        del x
        assert eventually(lambda: held() == 2)
        assert box.decrypt(lazy)
        del lazy
        assert eventually(lambda: held() == 1)
        del y
        gc.collect()
        assert eventually(lambda: held() == 0)


def test_a_random_op_is_fixed_when_it_is_recorded(box):
    x = box.encrypt(np.ones(4000))
    y = gb.nn.dropout(x, 0.25)
    first = box.decrypt(y)
    np.testing.assert_array_equal(box.decrypt([y, gb.grad(y.sum(), x)]), [first, first])
    assert set(first) == {0, 4 / 3}
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.05)
    fresh, *seeded = box.decrypt([gb.nn.dropout(x, 0.25, seed=seed) for seed in (None, 1, 1, 2)])
    assert [(a == b).all() for a, b in [(fresh, first), seeded[:2], seeded[1:]]] == [0, 1, 0]
    noise = box.decrypt(gb.nn.random_normal([100_000], 3.0, 2.0, seed=0))
    assert noise.dtype == np.float32
    assert (noise.mean(), noise.std()) == pytest.approx((3, 2), abs=0.03)
