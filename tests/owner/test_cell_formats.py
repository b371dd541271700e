"""Converting cells under a given format, as sealing with a schema does."""

import math
import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest

from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import BooleanFormat

MISFIT, GAP = "misfit", "gap"
MISSING = ("", "NA", "-999")


def outcomes(form, cells):
    # A slice, since a batch need not start at its buffer's start.
    values, missing, misfits = form.convert(pa.array(["x9", *cells])[1:], MISSING)
    assert not (missing & misfits).any()
    blanks = values[missing | misfits]
    assert np.isnan(blanks).all() if values.dtype.kind == "f" else not blanks.any()
    return [
        GAP if gap else MISFIT if misfit else value
        for value, gap, misfit in zip(values.tolist(), missing, misfits, strict=True)
    ]


def utc(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


CASES = {
    NumberFormat(): {
        **{"1": 1, "-1.5": -1.5, "+2": 2, ".5": 0.5, "5.": 5, "007": 7, "\u22123": -3},
        **{"1e-3": 1e-3, "1.e2": 100, "1.25D-02": 0.0125, "INF": math.inf, "-inf": -math.inf},
        **{"0." + "3" * 200: 1 / 3, "-998": -998, "-999": GAP, "": GAP, "NA": GAP, "NaN": GAP},
        **dict.fromkeys(["1,234", "1 234", "0x10", "1e400", "9" * 400, "$1", "(1)", "1-"], MISFIT),
        **dict.fromkeys([".", "-", "--1", "1.2.3", "1/2", "1e", "e5", "1_000", "\u0661"], MISFIT),
    },
    NumberFormat(",", ". "): {
        **{"1.234": 1234, "1.234,5": 1234.5, "1\u202f234,5": 1234.5, "-,5": -0.5, "12": 12},
        **dict.fromkeys(["1.5", "0.123", "1,2,3", "12.34.567"], MISFIT),
    },
    NumberFormat(group=",", bare=False): {
        **{"$1,098.00": 1098, "$(1,098.00)": -1098, "($5)": -5, "-$5": -5, "$ -5": -5, "5-": -5},
        **{"$-": 0, "- €": 0, "Rs.100": 100, "$.50": 0.5, "Fr. 10.-": 10, "12%": 12, "7 m2": 7},
        **{"₹1,23,456": 123456, "2 EUR": 2, "5 Fr.-": 5, "1e3 eV": 1000, "3 widgets": 3},
        **dict.fromkeys(["<5", "5+", "(5", "-(5)", "1,5", "5-6", "kg", "5 ft 3 in"], MISFIT),
    },
    NumberFormat(bare=False, unit="kg"): {"5 kg": 5, "6KGS": 6, "7": 7, "8 lb": MISFIT},
    NumberFormat(group=",", whole=True): {
        **{str(n): n for n in (0, -5, 2**53 + 1, 2**63 - 1, -(2**63))},
        **{"3.0": 3, "3.000": 3, "1,234": 1234, "0" * 30 + "7": 7, "": GAP},
        **dict.fromkeys(["3.05", "1e3", "inf", "NaN", str(2**63), str(-(2**63) - 1)], MISFIT),
        "9" * 30: MISFIT,
    },
    BooleanFormat(("ja",), ("nein", "0")): {"ja": True, "0": False, "Ja": MISFIT, "NA": GAP},
    TimeFormat("date"): {
        **{"2024-02-29": utc(2024, 2, 29), "0001-01-01": utc(1, 1, 1), "": GAP},
        "9999-12-31": utc(9999, 12, 31),
        **dict.fromkeys(["2023-02-29", "2024-13-01", "2024-01-00", "0000-01-01"], MISFIT),
        **dict.fromkeys(["2024-1-5", "01/02/2024", "2024-01-31T10:00:00"], MISFIT),
    },
    TimeFormat("datetime"): {
        "2024-01-31T09:30:00.25+01:00": utc(2024, 1, 31, 8, 30) + 0.25,
        "2024-01-31 09:30Z": utc(2024, 1, 31, 9, 30),
        "20240131T093000-0530": utc(2024, 1, 31, 15),
        "2024-01-31": utc(2024, 1, 31),
        "2024-01-31T24:00:00": utc(2024, 2, 1),
        **dict.fromkeys(["2024-01-31T24:00:01", "2024-01-31T10:60", "2024-01-31T25:00"], MISFIT),
    },
    TimeFormat("datetime", "any"): {
        "5 Jan 2024 12:30 am": utc(2024, 1, 5, 0, 30),
        "2024-07-01 12:00 Europe/Paris": utc(2024, 7, 1, 10),
        "2024-01-01 12:00 Europe/Paris": utc(2024, 1, 1, 11),
        # The first came twice, and the second never.
        "2024-10-27 02:30 Europe/Paris": MISFIT,
        "2024-03-31 02:30 Europe/Paris": MISFIT,
        **dict.fromkeys(["2024-01-01 12:00 No/Where", "2024-01-01 12:00 XYZ"], MISFIT),
        **dict.fromkeys(["01/02/2024", "13/02/2024", "5 Jan 2024 13:00 pm", "08:15"], MISFIT),
    },
    TimeFormat("date", "any", "mdy"): {"1/2/24": utc(2024, 1, 2), "13/02/2024": MISFIT},
    TimeFormat("date", "any", "ymd"): {"24/1/13": utc(2024, 1, 13), "01/02/2024": MISFIT},
    TimeFormat("date", "%Y-%m"): {"2024-02": utc(2024, 2, 1), "2024-02-01": MISFIT},
    TimeFormat("date", "%Y-%m-15"): {"2024-02-15": utc(2024, 2, 1), "2024-02-16": MISFIT},
    TimeFormat("date", "%Y%j"): {"2024366": utc(2024, 12, 31), "2023366": MISFIT},
    TimeFormat("date", "%d%m%Y"): {"01022024": utc(2024, 2, 1), "1112024": MISFIT},
    TimeFormat("time"): {"08:15": 29700, "00:30:00.5+01:00": 84600.5, "8 am": MISFIT},
    TimeFormat("time", "%I.%M %p"): {"12.05 AM": 300, "1.00 pm": 46800},
    TimeFormat("duration"): {
        **{"P1W2DT3H4M5.5S": 788645.5, "-PT90M": -5400, "25:00:01": 90001},
        **{"2 days 01:00:00": 176400, "P1M": MISFIT, "P1Y": MISFIT, "P": MISFIT, "PT": MISFIT},
    },
}


@pytest.mark.parametrize("form", CASES, ids=str)
def test_each_cell_gives_its_value_whatever_its_neighbours(form):
    cells, generator = list(CASES[form]), random.Random(0)
    mixtures = [generator.choices(cells, k=3) for _ in range(100)]
    for column in [], cells, *([cell] for cell in cells), *mixtures:
        assert outcomes(form, column) == [CASES[form][cell] for cell in column], column


@pytest.mark.parametrize("whole", [False, True])
def test_the_short_way_for_plain_numbers_accepts_nothing_more(whole):
    form, generator = NumberFormat(whole=whole), random.Random(1)
    cells = ["".join(generator.choices("-./019", k=generator.randint(1, 5))) for _ in range(600)]
    assert [outcomes(form, [cell])[0] for cell in cells] == outcomes(form, [*cells, "x"])[:-1]


@pytest.mark.parametrize(
    "pattern",
    [
        "%d/%m/%Y",
        "%m-%d-%y %I:%M %p",
        "%A, %B %d, %Y",
        "%d%b%Y:%H:%M:%S",
        "%Y%m%d%H%M%S",
        "%Y-%m-%dT%H:%M:%S.%f%z",
        "%a %b %d %H:%M:%S %z %Y",
        "%Y年%j",
    ],
)
def test_patterns_match_strptime(pattern):
    generator, cells, expected = random.Random(2), [], []
    for _ in range(500):
        zone = timezone(timedelta(minutes=generator.randrange(-720, 720, 15)))
        moment = datetime(1900, 1, 1, tzinfo=zone) + timedelta(generator.uniform(0, 80_000))
        cells.append(moment.strftime(pattern))
        parsed = datetime.strptime(cells[-1], pattern)
        expected.append(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp())
    assert outcomes(TimeFormat("datetime", pattern), cells) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TimeFormat("date", "%Y-%U"), "%U"),
        (lambda: TimeFormat("date", "%d/%m"), "no year"),
        (lambda: TimeFormat("date", "DD/MM/YYYY"), "no directive"),
        (lambda: TimeFormat("date", "%Y %y"), "twice"),
        (lambda: TimeFormat("time", "%I:%M"), "%p"),
        (lambda: NumberFormat(",", ","), "differ"),
        (lambda: NumberFormat("#"), "point or a comma"),
    ],
)
def test_a_format_that_cannot_be_followed_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
