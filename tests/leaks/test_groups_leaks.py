"""Group-bys and summaries look the same to the host, whatever the groups hold."""

import numpy as np
import pandas as pd
import pytest
from leaks.sight import Seen, difference
from leaks.test_filters import without_ciphertext
from leaks.watching import watching

import glovebox as gb

ROWS = np.arange(60)
WORLDS = {
    "even": {
        "job": np.array(["aa", "bb", "cc"])[ROWS % 3],
        "who": [f"P{row:02}" for row in ROWS],
        "pay": ROWS * 1.5,
        "age": ROWS,
    },
    "lopsided, with gaps": {
        "job": ["", "xyz", *["zzz"] * 58],
        "who": ["", *["P00"] * 59],
        "pay": np.resize([np.nan, np.inf, -np.inf, 1e308], 60),
        "age": np.where(ROWS < 2, 2**62, 0),
    },
}


def summaries(table):
    kept = table[table["age"] > 10]
    hows = ["count", "sum", "min", "std", "median", "last", "nunique"]
    yield kept.groupby("job", observed=True, dropna=False, sort=False)["pay"].agg(hows)
    yield kept.groupby("who")["pay"].agg(hows)
    yield kept["job"].value_counts(normalize=True)
    yield kept.describe()
    yield kept.corr(numeric_only=True)


def world(owner, server, name, then=lambda box, summary: None, **policy):
    path = owner.seal(pd.DataFrame(WORLDS[name]), id="who")
    with server.connect() as box:
        table = box.load(path, grant=owner.grant(path, server, **policy))
        with watching(box, without_ciphertext) as transcript:
            for summary in summaries(table):
                box.export(summary, result := owner.path())
                then(box, summary)
    assert len(owner.open(result)["pay"]) == 2
    # This request carries the table's own header, grant and ciphertext, which differ by their keys.
    return [Seen("names", None) if seen.deed == "names" else seen for seen in transcript]


def test_tables_with_different_groups_have_one_transcript(owner, served):
    first, second = (world(owner, served, name) for name in WORLDS)
    assert {"run", "export_data"} <= {seen.deed for seen in first}
    assert not difference(first, second, 0)


def test_no_summary_is_released_without_a_grant(owner, served):
    def refused(box, summary):
        for name in summary.columns[1:]:
            with pytest.raises(gb.PolicyError):
                box.decrypt(summary[name])

    world(owner, served, "even", refused)
