"""Which products leave, for whom, and what those workers get to see."""

import logging

import numpy as np
import pytest
from crew import error, keys, normal, serving
from scipy import stats
from sklearn.datasets import load_digits
from support import Served

import glovebox as gb
from glovebox.core.program import Instruction, Program
from glovebox.core.types import TensorType
from glovebox.enclave.shares.arithmetic import Shares
from glovebox.primitives.product import Matmul
from glovebox.primitives.shape import Reshape

X, W = normal(48, 64), normal(64, 40)


def counts(workers):
    return [len(worker.seen()) for worker in workers]


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (lambda a, b: a @ b, (300, 530), (530, 270)),  # Several tiles on each axis.
        (lambda a, b: a.T @ b.T, (300, 48), (40, 300)),
        (lambda a, b: a @ b, (2, 1, 48, 64), (3, 64, 40)),
        (lambda a, b: a[::-1, ::2] @ b[3:, 1:], (48, 128), (67, 41)),
        (lambda a, b: a @ b + (2 * a) @ b, (48, 64), (64, 40)),
    ],
)
def test_products_of_any_layout_agree_with_numpy(away, lend, workers, function, left, right):
    a, b = normal(*left), normal(*right, seed=1)
    x, w, exact = lend(a), lend(b), function(a, b)
    for pair, third in [((x, b), False), ((a, w), False), ((x, w), True)]:
        assert 1e-5 < error(away.decrypt(function(*pair)), exact) < 2e-4
        assert list(map(bool, counts(workers))) == [True, True, third]


def test_an_enclave_as_shipped_shares_a_wide_product_only(workers, owner):
    x, flags = normal(1024, 1024), [f"--worker={worker.address}" for worker in workers]
    with Served(*flags) as server, server.connect() as box:
        secret = owner.lend({"x": x}, box, server, open=True, workers=keys(workers))["x"]
        assert error(box.decrypt(secret @ x), x @ x) < 2e-3
        assert counts(workers) == [1, 1, 0]
        box.decrypt([secret[:, :256] @ x[:256], secret @ secret, secret.astype(np.float64) @ x])
        assert counts(workers) == [0, 0, 0]


def test_only_workers_that_all_grants_name_get_shares(away, lend, workers):
    everyone, nobody = lend(X), lend(X, [])
    first, last = lend(X, workers[:2]), lend(X, workers[1:])
    for product, due in [
        (last @ W, [0, 1, 1]),
        ((everyone + last) @ W, [0, 1, 1]),
        ((first + last) @ W, [0, 0, 0]),
        (nobody @ W, [0, 0, 0]),
        ((everyone + 0 * nobody) @ W, [0, 0, 0]),
        (everyone @ last.T, [0, 0, 0]),
        (everyone @ (W + 0 * nobody[0, 0]), [0, 0, 0]),
        (everyone @ (W + 0 * everyone[0, 0]), [1, 1, 1]),
        (away.encrypt(X) @ W, [1, 1, 0]),
    ]:
        away.decrypt(product)
        assert counts(workers) == due


def test_a_label_counts_even_if_the_planner_drops_its_source(away, lend, workers):
    """Empty values are all alike to the planner, so it makes one product of these two."""
    everyone, nobody = lend(X), lend(X, [])
    inputs = [*away._runtime.handles([everyone[:, :0], nobody[:, :0]]), X[:0], W]
    types = (inputs[0].type, inputs[1].type, *(TensorType(x.shape, x.dtype) for x in inputs[2:]))
    steps = [(Reshape((48, 0)), (i,)) for i in (0, 1)]
    steps += [(Matmul(), args) for args in [(4, 2), (5, 2), (6, 3), (7, 3)]]
    for outputs, due in [((8,), [1, 1, 0]), ((8, 9), [0, 0, 0]), ((9, 8), [0, 0, 0])]:
        program = Program(types, tuple(Instruction(*step) for step in steps), outputs)
        away._session.run(program, inputs, [None] * len(outputs))
        assert counts(workers) == due


def test_a_weight_that_a_loop_taints_is_never_sent_plain(away, lend, workers):
    square = normal(40, 40)
    types = (TensorType(square.shape, square.dtype),) * 2
    program = Program(types, (Instruction(Matmul(), (1, 0)),), (2,))
    away._session.run(
        program, [square, *away._runtime.handles([lend(square)])], types[:1], (3, 1, 0)
    )
    for worker in workers:
        assert [(r["name"], len(r["right"][0])) for r in worker.seen()] == [(None, 2)] * 3


def test_one_worker_under_two_addresses_is_one_worker(workers, owner):
    twice = [workers[0].address, workers[0].address.replace("127.0.0.1", "localhost")]
    with serving(twice) as server, server.connect() as box:
        x = owner.lend({"x": X}, box, server, open=True, workers=keys(workers))["x"]
        box.decrypt([x @ W, box.encrypt(X) @ W])
    assert counts(workers) == [0, 0, 0]


def test_a_plain_weight_is_sent_once_for_each_connection(away, lend, workers, hub):
    x, held, changed = lend(X), away.encrypt(W), W.copy()
    changed[-1, -1] += 1
    for weight, exact in [(W, W), (W, W), (held, W), (held, W), (changed, changed), (held, W)]:
        assert error(away.decrypt(x @ weight), X @ exact) < 2e-4
    with hub.connect() as other:
        other.decrypt(other.encrypt(X) @ W)
    for worker in workers[:2]:
        assert [int("right" in r) for r in worker.seen()] == [1, 0, 0, 0, 1, 0, 1]


def test_a_secret_weight_has_no_name_and_new_shares_each_time(away, lend, workers):
    x, w = lend(X), lend(W)
    for _ in range(2):
        away.decrypt(x @ w)
    for worker in workers:
        requests = worker.seen()
        parts = [bytes(part) for r in requests for side in ("left", "right") for part in r[side][0]]
        assert [r["name"] for r in requests] == [None, None]
        assert len(set(parts)) == len(parts) == 8


def looks_random(share, plain):
    """Each byte is uniform, and the whole is uncorrelated. Chance fails this once in 10^8."""
    columns = np.ascontiguousarray(share).view(np.uint8).reshape(-1, 4).T
    uniform = all(stats.chisquare(np.bincount(c, minlength=256)).pvalue > 1e-9 for c in columns)
    related = plain.any() and stats.pearsonr(np.float64(share.flat), plain.ravel()).pvalue < 1e-9
    return uniform and not related


@pytest.mark.parametrize("data", ["zeros", "digits"])
def test_what_one_worker_receives_looks_random(away, lend, workers, data):
    plain = np.float32(load_digits().data[:1024].reshape(256, 256) * (data == "digits"))
    x, examined = lend(plain), 0
    away.decrypt([x @ normal(256, 32), x @ x])
    for request in (request for worker in workers for request in worker.seen()):
        for side in ["left"] if request["name"] else ["left", "right"]:
            shares = Shares(*request[side])
            views = [shares.expand(i) for i in range(len(shares.parts))]
            if len(views) == 2:
                views += [views[0] + views[1], views[0] - views[1]]
            assert all(looks_random(view, plain) for view in views)
            examined += len(views)
    assert examined == 2 + 3 * 2 * 4

    for spread in (1, 100):
        noisy = plain + spread * 16 * normal(256, 256)
        assert not looks_random(noisy, plain)
        assert not looks_random(np.int32(noisy / np.abs(noisy).max() * 2e9), plain)


def test_odd_rows_change_nothing_in_the_form_of_a_request(away, lend, workers):
    def form(value):
        if isinstance(value, tuple):
            return tuple(map(form, value))
        return np.shape(value) if isinstance(value, np.ndarray) else type(value)

    odd, forms = X.copy(), []
    odd[0], odd[1, 2], odd[2, 3] = 0, np.nan, np.inf
    away.decrypt(lend(X) @ W)
    counts(workers)
    for values in (X, odd):
        x = lend(values)
        found, _ = away.decrypt([x @ W, x @ x.T])
        seen = [request for worker in workers for request in worker.seen()]
        forms.append([(r["name"], r["left"][1:], form(tuple(r.values()))) for r in seen])
    assert forms[0] == forms[1]
    assert not found[0].any()
    assert np.isnan(found[1:3]).all()
    assert error(found[3:], X[3:] @ W) < 2e-4


def test_the_log_says_which_products_will_leave(away, lend, workers, caplog):
    x, few = lend(X), lend(X, workers[1:])
    with caplog.at_level(logging.INFO, "glovebox.workers"):
        for _ in range(2):
            away.decrypt([x @ W, few @ x.T, x[:2] @ W])
    assert caplog.messages == [
        f"secret [48, 64] @ plain [64, 40] leaves for {workers[0].address}, {workers[1].address}",
        "secret [48, 64] @ secret [64, 48] stays: it needs 3 workers, and its grants allow 2",
    ]
    assert counts(workers) == [2, 2, 0]


def test_a_refused_release_sends_nothing_to_workers(away, owner, hub, workers):
    x = owner.lend({"x": X}, away, hub, workers=keys(workers))["x"]
    with pytest.raises(gb.PolicyError):
        away.decrypt(x @ W)
    assert counts(workers) == [0, 0, 0]
    away.export({"y": x @ W}, path := owner.path())
    assert counts(workers) == [1, 1, 0]
    assert error(owner.open(path)["y"], X @ W) < 2e-4
