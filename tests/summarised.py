"""A table to group and summarise, and the check that a summary equals pandas's."""

import numpy as np
import pandas as pd
from tables import assert_same, visits


def wards(rows=60, seed=0):
    """`visits`, with a large mean, large whole numbers, many categories and durations."""
    random, frame = np.random.default_rng(seed + 1), visits(rows, seed)
    return frame.assign(
        level=1e9 + random.normal(size=rows),
        big=2**55 + random.integers(1000, size=rows),
        bed=np.resize([f"bed {n:02}" for n in range(53)], rows)[random.permutation(rows)],
        stay=pd.to_timedelta(random.integers(10**6, size=rows), "s").where(frame.kg.notna()),
    )


def with_categories(frame):
    """pandas keeps an empty group only for a categorical."""
    return frame.astype({"ward": "category", "bed": "category", "sick": "category"})


def assert_same_summary(found, expected, rtol=1e-9):
    """The row labels count, and times may differ by their rounding to microseconds."""
    expected = pd.DataFrame(expected)
    assert found.index.names == expected.index.names
    found, expected = (x.reset_index() for x in (found, expected))
    assert list(found) == list(expected)
    for name in found:
        ours, theirs = found[name], expected[name]
        if isinstance(theirs.dtype, pd.CategoricalDtype):
            theirs = pd.Series(theirs.tolist())
        if ours.dtype.kind in "Mm":
            # pandas rounds a mean to its column's unit, which may be seconds.
            theirs = theirs.astype(f"{ours.dtype.kind}8[us]")
            assert ours.isna().equals(theirs.isna()), name
            assert not ((ours - theirs).abs() > pd.Timedelta(1, "s")).any(), name
        elif ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs.astype(float), rtol, 1e-12, err_msg=name)
        elif ours.dtype.kind == theirs.dtype.kind == "i":
            assert ours.tolist() == theirs.tolist(), name
        else:
            assert_same(ours.to_frame(), theirs.to_frame(name))
