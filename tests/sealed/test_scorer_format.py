"""Every later Glovebox must run the scorers of version 1. Never write these fixtures again."""

import dataclasses
import math
from pathlib import Path

import msgpack
import numpy as np
from sealed.test_specification import decrypt, hkdf, split

import glovebox as gb
import glovebox.primitives
from glovebox.core.op import OPS

FOLDER = Path(__file__).parent / "fixtures" / "scorer1"
WEIGHTS = np.arange(12).reshape(4, 3) / 10 - 0.5


def test_the_stored_scorer_gives_its_scores():
    new = {"job": ["welder", "actor", "clerk"], "person": ["E", "F", "G"], "age": [50, 25, None]}
    scores = gb.owner.score(FOLDER / "scorer.sealed", new, FOLDER / "owner.key")
    hidden = np.tanh(np.array([[2, 0, 0, 1], [-0.5, 0, 0, 0], [0, 1, 0, 0]]) @ WEIGHTS)
    expected = {
        "score": 1 / (1 + np.exp(-hidden.sum(1))),
        "class": hidden.argmax(1),
        "sorted": np.sort(hidden).cumsum(1)[:, ::-1],
        "embedded": [0.6, 0.6, 0.4],  # `take` counts -1 from the end.
        "pairs": np.minimum(hidden[:, 1:], hidden[:, :-1]),
    }
    assert list(scores) == ["person", *expected]
    assert list(scores["person"]) == new["person"]
    for name, values in expected.items():
        np.testing.assert_allclose(scores[name], values, 0, 1e-6, err_msg=name)


def test_every_op_keeps_its_name_and_its_attributes():
    """A scorer stores both. An op that needs other attributes needs another name."""
    kinds = {int: "int", str: "str"}

    def signature(name):
        fields = (f"{f.name}: {kinds.get(f.type, 'ints')}" for f in dataclasses.fields(OPS[name]))
        return f"{name}({', '.join(fields)})"

    assert set((FOLDER / "ops.txt").read_text().splitlines()) <= set(map(signature, OPS))


def test_the_stored_scorer_is_as_the_formats_page_says():
    data, secret = (FOLDER / "scorer.sealed").read_bytes(), (FOLDER / "owner.key").read_text()
    header, _ = split(data)
    (id,) = header["tables"]
    key = hkdf(
        id + hkdf(bytes.fromhex(secret.split()[1]), id, b"table"), header["salt"], b"combined"
    )

    def size(dtype, shape):
        return np.dtype(dtype).itemsize * math.prod(shape)

    arrays = [[a["dtype"], a["shape"]] for a in header["arrays"]]
    table, code, constants, *weights = decrypt(data, key, [size(*array) for array in arrays])
    description = msgpack.unpackb(header["description"])
    code = msgpack.unpackb(code[: description.pop("program_size")])
    outputs = ["score", "class", "sorted", "embedded", "pairs"]
    assert description == {"scorer": 1, "columns": ["age", "job"], "outputs": outputs}
    assert [a["name"] for a in header["arrays"][:3]] == ["table", "program", "constants"]
    assert split(table)[0]["tables"] == [id]
    inputs, instructions, results = code.pop("program")
    assert 0 < code.pop("features") < len(instructions)
    assert (code, len(results)) == ({}, len(outputs))
    assert inputs[: 2 + len(weights)] == [["int64", [1]], ["int32", [1]], *arrays[3:]]
    assert 0 <= len(constants) - sum(size(*type) for type in inputs[2 + len(weights) :]) < 8
    assert (np.arange(12, dtype="<f4") / 10 - 0.5).tobytes() in weights
