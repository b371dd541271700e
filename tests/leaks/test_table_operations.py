"""Filters, new columns, sorts and splits look the same to the host, whatever the cells are."""

import numpy as np
import pytest
from leaks.sight import difference
from leaks.test_filters import without_ciphertext
from leaks.test_hidden_choices import watching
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


def test_two_worlds_have_one_transcript(owner, served):
    seen = []
    for frame in worlds():
        path = sealed(owner, frame)
        with served.connect() as box:
            table = box.load(path, grant=owner.grant(path, served))
            with watching(box, without_ciphertext) as transcript:
                seen.append((transcript, analyse(box, table, owner.path())))
    (first, shown), (second, also_shown) = seen
    assert shown == also_shown
    assert sum(entry.deed == "run" for entry in first) > 5
    assert not difference(first, second, 0)
