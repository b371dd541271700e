"""Columns of times take plain times, in comparisons and as ranges."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest

import glovebox as gb

same = np.testing.assert_array_equal
DAYS = np.array(["2020-12-31", "2021-01-01", "2021-01-03", "NaT"], "M8[D]")
MOMENTS = DAYS + np.timedelta64(34_200_123_457, "us")
NEW_YEAR = [
    "2021-01-01",
    "2021-01-01T01:00:00+01:00",
    dt.date(2021, 1, 1),
    dt.datetime(2021, 1, 1),
    np.datetime64("2021"),
    np.datetime64("2021-01-01", "ns"),
    pd.Timestamp("2021-01-01"),
    pd.Timestamp("2020-12-31 19:00-05:00"),
]


@pytest.fixture
def table(owner, box):
    columns = {
        "day": DAYS.tolist(),
        "moment": MOMENTS,
        "clock": [dt.time(hour, 30) for hour in (8, 9, 10, 11)],
        "stay": pd.to_timedelta([12, 36, 48, 60], "h"),
    }
    return owner.lend(pd.DataFrame(columns), box)


@pytest.mark.parametrize("date", NEW_YEAR, ids=repr)
def test_a_date_in_any_form_compares_and_bounds(table, box, date):
    day = table["day"]
    same(box.decrypt(day > date), DAYS[1] < DAYS)
    same(box.decrypt(date >= day), DAYS[1] >= DAYS)
    same(box.decrypt(day == date), DAYS[1] == DAYS)
    same(box.decrypt(table["moment"] < date), DAYS[1] > MOMENTS)
    same(box.decrypt((day - date) / 86400), [-1, 0, 2, np.nan])
    same(box.decrypt(gb.clip(day, date, "2021-01-02") - day)[:3], [86400, 0, -86400])
    same(box.decrypt(table.features(["day"], {"day": (date, "2021-01-09")}).T), [[0, 0, 0.25, 0.5]])


def test_arrays_times_of_day_and_durations(table, box):
    same(box.decrypt(table["moment"] == MOMENTS), [True, True, True, False])
    same(box.decrypt(table["day"] != pd.NaT), [True] * 4)
    for time in "09:30", dt.time(9, 30):
        same(box.decrypt(table["clock"] > time), [False, False, True, True])
    for span in "36:00:00", dt.timedelta(hours=36), np.timedelta64(36, "h"), pd.Timedelta("36h"):
        same(box.decrypt(table["stay"] == span), [False, True, False, False])
        same(box.decrypt(table["day"] + span - table["day"])[0], 36 * 3600)
    same(box.decrypt(table["day"] - dt.timedelta(1) - table["day"])[0], -86400)
    scaled = table.features(["clock", "day"], {"clock": ("08:30", "12:30"), "day": ("0", 1)})
    same(box.decrypt(scaled)[:, 0], [0, 0.25, 0.5, 0.75])


@pytest.mark.parametrize("bad", ["01/02/2021", "2021-02-30", "today", "", dt.timedelta(1)])
def test_what_is_no_date_is_refused_with_an_example(table, bad):
    with pytest.raises(gb.ShapeError, match='is not a date: write "2024-01-31"'):
        gb.greater(table["day"], bad)
    with pytest.raises(gb.TableError, match=r"range of 'day'.*is not a date"):
        table.features(["day"], {"day": (bad, "2030-01-01")})
