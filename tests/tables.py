"""A table with every kind of column, and the check that a Table equals a DataFrame."""

import numpy as np
import pandas as pd


def visits(rows=60, seed=0):
    random = np.random.default_rng(seed)

    def gappy(values, share=0.15):
        return pd.Series(values).mask(random.random(rows) < share)

    seconds = random.integers(-(10**9), 2 * 10**9, rows)
    people = np.array([f"{'Pépz'[n % 4]}-patient-{n}" for n in range(max(rows // 3, 4))])
    return pd.DataFrame(
        {
            "who": gappy(random.choice(people, rows)),
            "seen": gappy(seconds.astype("M8[s]")),
            "ward": gappy(np.resize(["south", "east", "north"], rows)[random.permutation(rows)]),
            "age": random.integers(0, 90, rows),
            "kg": gappy(random.normal(75, 12, rows).round()),
            "sick": random.random(rows) < 0.3,
            "row": np.arange(rows),
        }
    )


def sealed(owner, frame, **options):
    return owner.seal(frame, id="who", **options)


def assert_same(found, expected):
    """For two DataFrames. The index does not count, nor whether a whole number is a float."""

    def plain(frame):
        columns = {}
        for name, column in frame.reset_index(drop=True).items():
            if column.dtype.kind in "Mm":
                columns[name] = column.dt.as_unit("us")
            elif column.dtype.kind in "biuf":
                columns[name] = column.astype(float)
            else:
                columns[name] = column.astype(object).where(column.notna(), "").astype(str)
        return pd.DataFrame(columns)

    pd.testing.assert_frame_equal(plain(found), plain(expected), rtol=1e-12, atol=1e-12)


def opened(owner, box, table):
    """What the owner gets of an export, as a DataFrame."""
    box.export(table, path := owner.path())
    return pd.DataFrame(owner.open(path))
