"""The enclave checks every request itself, whatever the host's library would have allowed."""

import numpy as np
import pytest

import glovebox as gb

VECTOR = ["float32", [3]]
X = np.ones(3, np.float32)


def request(instructions=(), inputs=(VECTOR,), outputs=(0,), values=(X,), **fields):
    define = [inputs, instructions, outputs]
    keep = [None] * len(outputs)
    return {
        "type": "run",
        "program": -1,
        "define": define,
        "inputs": values,
        "keep": keep,
        **fields,
    }


BAD = {
    "unknown op": (request([["system", [], [0]]]), "no op 'system'"),
    "later value": (request([["exp", [], [1]]]), "not yet defined"),
    "negative value": (request([["exp", [], [-1]]]), "not yet defined"),
    "unknown output": (request(outputs=[7]), "output is not defined"),
    "too many inputs": (request([["sum", [[0]], [0, 0]]]), "does not take 2 inputs"),
    "no inputs": (request([["exp", [], []]]), "takes 1 inputs"),
    "missing attribute": (request([["sum", [], [0]]]), "malformed program"),
    "attribute of another type": (request([["cumsum", ["0"], [0]]]), "malformed program"),
    "axis out of range": (request([["sum", [[1]], [0]]]), "out of range"),
    "wrong size": (request([["reshape", [[4]], [0]]]), "cannot reshape"),
    "negative sizes": (request([["reshape", [[-1, -3]], [0]]]), "negative"),
    "slice past the end": (request([["slice", [[2], [1], [2]], [0]]]), "leaves its axis"),
    "object dtype": (request([["cast", ["object"], [0]]]), "not supported"),
    "float indices": (request([["gather", [], [0, 0]]]), "must be integers"),
    "too large to describe": (request([["broadcast", [[2**60, 3]], [0]]]), "too large"),
    "too large to hold": (
        request([["broadcast", [[2**44, 3]], [0]], ["exp", [], [1]]], outputs=[2], keep=[7]),
        "needs .* bytes",
    ),
    "too large on the way": (
        request(
            [["broadcast", [[2**44, 3]], [0]], ["exp", [], [1]], ["sum", [[0]], [2]]], outputs=[3]
        ),
        "needs .* bytes",
    ),
    "too large to return": (
        request([["broadcast", [[2**30, 3]], [0]]], outputs=[1]),
        "over one message's limit",
    ),
    "input of another shape": (request(values=[X[:2]]), r"must be float32\[3\]"),
    "input of another dtype": (request(values=[X.astype(float)]), r"must be float32\[3\]"),
    "input missing": (request(values=[]), "takes 1 inputs"),
    "unknown handle": (request(values=[10**9]), "holds no value"),
    "state that changes type": (
        request([["sum", [[0]], [0]]], outputs=[1], loop=[2, 1, 0]),
        "keep its type",
    ),
    "more state than inputs": (request(loop=[2, 5, 0]), "more inputs"),
    "no steps": (request(loop=[0, 1, 0]), "malformed loop"),
    "unknown program": ({"type": "run", "program": -2, "inputs": [], "keep": []}, "no program"),
    "missing field": ({"type": "run", "program": -2}, "malformed message: inputs"),
    "boolean for an id": (request(program=True), "malformed message: program"),
    "unknown request": ({"type": "dump"}, "no request 'dump'"),
    "no type": ({}, "malformed message"),
    "data without a table": ({"type": "load_data", "data": b"x"}, "no table or checkpoint"),
}


@pytest.mark.parametrize(("message", "complaint"), BAD.values(), ids=BAD)
def test_a_bad_request_is_refused_and_the_next_is_answered(box, message, complaint):
    with pytest.raises(gb.Error, match=complaint):
        box._session.request(message)
    (value,) = box._session.request(request([["negative", [], [0]]], outputs=[1]))["values"]
    assert value.tolist() == [-1, -1, -1]


def test_a_boolean_is_zero_or_one_whatever_byte_was_sent(box):
    odd = np.array([0, 1, 7], np.uint8).view(bool)
    message = request([["mask", [], [0, 1]]], [VECTOR, ["bool", [3]]], [2, 1], [X, odd])
    masked, flags = box._session.request(message)["values"]
    assert masked.tolist() == flags.view(np.uint8).tolist() == [0, 1, 1]
