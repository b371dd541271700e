"""Filters, new columns, sorts and splits look the same to the host, whatever the cells are."""

import gc

import numpy as np
import pytest
from leaks.test_category_names import shapes
from tables import sealed, visits

import glovebox as gb


def worlds():
    """The same header. In the second, nearly every row is dropped, a duplicate or missing."""
    first, second = visits(), visits(seed=1)
    second.loc[10:, ["who", "ward", "age"]] = first["who"].dropna().iloc[0], "east", 3
    second.loc[5:, ["kg", "seen"]] = np.nan
    second.loc[:9, "ward"] = ["a", "b"] + [None] * 8
    second.loc[0, ["who", "kg"]] = max(first["who"].dropna(), key=lambda s: len(s.encode())), np.inf
    return first, second


def analyse(box, table, path):
    t = table[table["age"].between(18, 65) | table["ward"].isin(["north", None])]
    t = t.dropna(subset="seen").fillna({"ward": "unknown", "who": "nobody"})
    t = t.assign(
        month=t["seen"].dt.month,
        band=gb.cut(t["kg"], 3),
        quartile=gb.qcut(t["kg"], 4),
        known=t["who"].isin(table["who"]),
    )
    t = box.compute(t.sort_values(["ward", "who"]).drop_duplicates("who"))
    parts = *t.split(0.5, 0, stratify="ward"), *t.split(0.5, 0, groups="who"), t.head()
    for part in parts:
        box.export(part.assign(x=part.features(["month", "band"])), path)
    with pytest.raises(gb.PolicyError):
        box.decrypt(t.filter(["age"]))
    return repr(t), path.stat().st_size


def transcript(owner, served, frame):
    """Each request with its reply, apart from ciphertext, and what the analysis shows."""
    path, seen = sealed(owner, frame), []
    with served.connect() as box, pytest.MonkeyPatch.context() as patch:
        table = box.load(path, grant=owner.grant(path, served))
        send = box._session.connection.request

        def record(message):
            seen.append(shapes(message))
            seen.append(shapes(reply := send(message)))
            return reply

        patch.setattr(box._session.connection, "request", record)
        gc.disable()  # When it runs is chance, and decides when some values are freed.
        try:
            return seen, analyse(box, table, owner.path())
        finally:
            gc.enable()


def test_two_worlds_have_one_transcript(owner, served):
    first, second = (transcript(owner, served, frame) for frame in worlds())
    assert {"run", "export_data", "budget"} <= {entry.get("type") for entry in first[0]}
    assert repr(first) == repr(second)  # As text, in which NaN equals NaN.
