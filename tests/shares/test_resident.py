"""A NumPy weight that is passed again is neither sent to the enclave nor hashed again."""

import numpy as np
import pytest
from crew import error, keys, normal, serving

from glovebox.wire import codec

X, W = normal(32, 512), normal(512, 512)


@pytest.fixture
def sent(monkeypatch):
    """The arrays as large as the weight that this process sends."""
    found, encode_head = [], codec.encode_head

    def recording(message):
        head, arrays = encode_head(message)
        found.extend(array for array in arrays if array.nbytes >= W.nbytes)
        return head, arrays

    monkeypatch.setattr(codec, "encode_head", recording)
    return found


def test_it_is_sent_and_hashed_once(workers, owner, sent):
    counting = (
        "from glovebox.enclave.shares import weights\n"
        "import hashlib, sys, types\n"
        "def sha256(data): sys.stderr.write('h'); sys.stderr.flush(); return hashlib.sha256(data)\n"
        "weights.hashlib = types.SimpleNamespace(sha256=sha256)\n"
    )
    with serving([worker.address for worker in workers], patch=counting) as server:
        with server.connect() as box:
            x = owner.lend({"x": X}, box, server, open=True, workers=keys(workers))["x"]
            for weight in (W, W, W.copy()):
                assert error(box.decrypt(x @ weight), X @ W) < 2e-4
        assert len(sent) == 1
        assert server.stop() == b"h" * 4  # Its tiles.


def test_one_that_has_changed_gives_the_new_result(away, lend, sent):
    x, weight = lend(X), W.copy()
    earlier = x @ weight
    for place in [(0, 0), (3, 77), (511, 511), (200, 1)]:
        away.decrypt(x @ weight)
        weight[place] += 30
        assert error(away.decrypt(x @ weight), X @ weight) < 2e-3
    assert len(sent) == 5
    assert error(away.decrypt(earlier), X @ W) < 2e-4


def test_other_arrays_are_not_kept(away, lend, box, sent):
    for enclave, result in [(away, lend(X)[:1] + W), (box, box.encrypt(X) @ W)]:
        enclave.decrypt(result)
        enclave.decrypt(result * 2)
    assert len(sent) == 4


def test_they_take_an_eighth_of_the_memory_and_give_it_back(workers, sent):
    weights = [normal(512, 512, seed=seed) for seed in range(3)]
    with (
        serving([w.address for w in workers], "--memory", "16M") as server,
        server.connect() as box,
    ):
        x = box.encrypt(X)
        for index, uploads in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]:
            assert error(box.decrypt(x @ weights[index]), X @ weights[index]) < 2e-4
            assert len(sent) == uploads
        # This leaves less than the two weights take.
        held = []
        for _ in range(27):
            held.append(box.encrypt(np.zeros(1 << 17, np.float32)))
        assert not box._session._operands.entries
