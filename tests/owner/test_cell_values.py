"""How the cells of a text file become numbers, dates and categories."""

import math

import numpy as np
import pytest

from glovebox.errors import TableError

NAN = math.nan


def column(cells, separator="\t"):
    return f"x{separator}n\n" + "".join(f"{cell}{separator}{i}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize(
    "cells",
    [
        ["02134", "10001", "94103"],
        ["287130e0", "12345678", "55667788"],
        ["287130e0", "12345678", "55667788", "68fd1e64"],
        [str(2**64 + 1), str(2**64 + 2)],
        [str(2**53 + 1), ""],
        ["NA", "ZA", "US"],
        ["None", "-", "Brick"],
        ["yes", "no", "no"],
        ["a", "b", "3"],
    ],
    ids=str,
)
def test_text_that_only_looks_like_something_else_is_kept(read, cells):
    assert read(column(cells))["x"].tolist() == cells


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ([2**63 - 1, -(2**63)], {}, [2**63 - 1, -(2**63)]),
        (["1", "NA", "3"], {}, [1, NAN, 3]),
        (["", ""], {}, [NAN, NAN]),
        (["inf", "-Infinity", ".5", "5.", "1e5"], {}, [math.inf, -math.inf, 0.5, 5, 1e5]),
        (["0.1234567890123456789"], {}, [0.1234567890123456789]),
        (["TRUE", "false"], {}, [True, False]),
        (["TRUE", ""], {}, [1, NAN]),
        (["1.234", "2"], {"decimal": "."}, [1.234, 2]),
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1,234", "2"], {"decimal": "."}, [1234.0, 2]),
        (["1,234", "2"], {"decimal": ","}, [1.234, 2]),
        (["08", "09", "10"], {"numeric": ["x"]}, [8, 9, 10]),
        (["-999", "5"], {"missing": ["-999"]}, [NAN, 5]),
        (
            ["1970-01-02", "1970/2/1", "3 Jan 1970", "January 1, 1970"],
            {},
            [86400, 2678400, 172800, 0],
        ),
        (["1970-01-01T01:00:00.5+01:00", "1970-01-01 12:01 AM"], {}, [0.5, 60]),
        (["13/01/1970", "01/02/1970"], {}, [12 * 86400, 31 * 86400]),
        (["01/13/1970", "01/02/1970"], {}, [12 * 86400, 86400]),
        (["01.02.1970"], {"date_order": "mdy"}, [86400]),
    ],
    ids=str,
)
def test_numbers(read, cells, options, expected):
    np.testing.assert_array_equal(read(column(cells), **options)["x"], expected, strict=True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (column(["5", "1,234"]), "Line 3.*--decimal"),
        (column(["5", "1.234"], ";"), "Line 3.*--decimal"),
        (column(["01/02/2024"]), "Line 2.*--date-order"),
        (column(["2024-02-28", "2024-02-30"]), "Line 3.*calendar"),
        (column(["2024-02-28", "soon", "2024-02-29"]), "Line 3.*not a date"),
        (column(["5 kg", "6 lb"]), "Line 3.*unit"),
        (column([*range(20), *["unknown"] * 50]), "Line 22.*--missing"),
        (column(["2020", "2O21", "2022"]), "Line 3.*--categorical x"),
    ],
    ids=lambda value: value[:24],
)
def test_unclear_columns_are_refused_unless_kept_as_text(read, contents, message):
    with pytest.raises(TableError, match=message):
        read(contents)
    assert read(contents, categorical=["x"])["x"].dtype == object
