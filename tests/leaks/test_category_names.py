"""What the host sends and gets while it works by name is the same whatever the names are."""

import numpy as np
import pandas as pd
from support import record_requests

import glovebox as gb

WORLDS = [
    (["a", "b", None, "a"], ["a", "b", "z", "z"]),
    (["10", "7", "a name of thirty letters or so", "7"], [None, "é", "q", "q"]),
]


def shapes(x):
    """Without the grants, headers and ciphertext, which differ with the keys."""
    if isinstance(x, dict):
        return {key: shapes(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(shapes, x))
    if isinstance(x, np.ndarray):
        return x.shape if x.dtype == np.uint8 else x.tolist()
    return len(x) if isinstance(x, bytes) else x


def test_the_requests_and_the_result_have_one_form(owner, served, monkeypatch):
    seen = []
    for world in WORLDS:
        with served.connect() as box:
            north, south = (owner.lend(pd.DataFrame({"job": x}), box, served) for x in world)
            requests = record_requests(box, monkeypatch)
            pooled = gb.concat([north, south]).fillna({"job": "b"})
            job = pooled["job"]
            values = {"job": job, "is": job == "a", "in": job.isin(["7"]), "before": job < "c"}
            box.export(values | {"same": north["job"] == south["job"]}, path := owner.path())
            seen.append((shapes(requests), path.stat().st_size))
        cells = pd.Series([*world[0], *world[1]]).fillna("b")
        assert owner.open(path)["before"].tolist() == cells.lt("c").tolist()
    assert seen[0] == seen[1]
