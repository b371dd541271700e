"""Parquet files and tables in memory, as pandas and Spark write them."""

import datetime
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from glovebox.errors import TableError
from glovebox.owner.reading import read_table
from glovebox.owner.reading.options import ReadingOptions


@pytest.fixture(params=["DataFrame", "Arrow", "Parquet"])
def saved(request, tmp_path):
    def saved(frame):
        if request.param == "Parquet":
            frame.to_parquet(tmp_path / "table", row_group_size=2)
            return tmp_path / "table"
        return frame if request.param == "DataFrame" else pa.Table.from_pandas(frame)

    return saved


def cells(source, **options):
    """Each column's field and values."""
    table = read_table(source, ReadingOptions(**options), {})
    parts = zip(*table.read(table.fields), strict=True)
    values = [[value for part in column for value in part.tolist()] for column in parts]
    return {field.name: (field, found) for field, found in zip(table.fields, values, strict=True)}


def test_int96_times_keep_far_dates(tmp_path):
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1, 0, 0, 1)]
    table = pa.table({"until": pa.array(days, pa.timestamp("us"))})
    pq.write_table(table, tmp_path / "table", use_deprecated_int96_timestamps=True)
    field, found = cells(tmp_path / "table")["until"]
    assert found == np.array(days, "M8[s]").astype(int).tolist()
    assert field.temporal == "datetime"


@pytest.mark.parametrize("years", [range(2020, 2024), range(2030, 2010, -5), [2020, 2021, 2025, 1]])
def test_a_named_index_is_a_column(saved, years):
    frame = pd.DataFrame({"x": [1.5, 2, 3, 4]}, pd.Index(years, name="year"))
    assert cells(saved(frame))["year"][1] == list(years)
    assert list(cells(saved(frame), drop=["x"])) == ["year"]
    assert cells(saved(frame), drop=["x"])["year"][1] == list(years)
    assert list(cells(saved(frame.rename_axis(None)))) == ["x"]


def test_an_index_that_no_longer_fits_is_refused():
    frame = pd.DataFrame({"x": [1, 2, 3]}, pd.RangeIndex(2020, 2023, name="year"))
    with pytest.raises(TableError, match=r"'year' no longer fits.*reset_index"):
        cells(pa.Table.from_pandas(frame).slice(1))


@pytest.mark.parametrize(
    "frequency",
    ["M", "2M", "Q", "Q-MAR", "Y", "Y-JUN", "W", "W-MON", "W-SAT", "D", "h", "15min", "s", "ms"],
)
def test_a_period_is_the_time_at_which_it_starts(saved, frequency):
    periods = pd.PeriodIndex(["2023-01-17 09:30", None, "1969-03-02", "2024-12-31"], freq=frequency)
    field, found = cells(saved(pd.DataFrame({"when": periods})))["when"]
    expected = (periods.start_time - pd.Timestamp(0)).total_seconds()
    np.testing.assert_array_equal(found, expected)
    assert field.temporal == ("datetime" if frequency[-1].islower() else "date")


def test_periods_need_no_pandas(tmp_path):
    pd.DataFrame({"m": pd.period_range("2023-01", "2023-03", freq="M")}).to_parquet(tmp_path / "t")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    program = (
        "import glovebox as gb; gb.owner.keygen('k');"
        "gb.owner.seal('t', 'k', 's')\n"
        "with gb.Enclave() as box: print(box.decrypt(box.load('s', key='k')['m']).tolist())"
    )
    found = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert found.strip() == "[1672531200, 1675209600, 1677628800]"


def test_an_ordered_categorical_keeps_its_order(saved):
    order = ("low", "mid", "high", "top")
    frame = pd.DataFrame({"risk": pd.Categorical(["high", "low", None, "mid"], order, True)})
    frame["plain"] = frame["risk"].cat.as_unordered()
    found = cells(saved(frame))
    assert (found["risk"][0].order, found["plain"][0].order) == (order, None)
    assert found["risk"][1] == ["high", "low", "", "mid"]


def test_ids_are_spelled_as_in_a_text_file(saved):
    frame = pd.DataFrame({"a": [7, 10**12, 3], "b": [7, 1e12, None], "c": [" 7", "C30", None]})
    found = cells(saved(frame), id=list(frame))
    assert {field.kind for field, _ in found.values()} == {"id"}
    assert found["a"][1] == ["7", "1000000000000", "3"]
    assert found["b"][1] == ["7", "1000000000000", ""]
    assert found["c"][1] == ["7", "C30", ""]


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="this pyarrow has no UUID type")
def test_a_uuid_is_an_id_in_its_usual_spelling():
    id = uuid.UUID(int=12345)
    table = pa.table({"id": pa.array([id.bytes, None], pa.uuid())})
    assert cells(table, id=["id"])["id"][1] == [str(id), ""]


@pytest.mark.parametrize("value", [1.5, 2.0**60, np.inf, np.float32(2**25)])
def test_floats_that_may_have_lost_digits_are_no_ids(value):
    with pytest.raises(TableError, match="cannot be ids"):
        cells({"id": np.array([value])}, id=["id"])


def test_a_dropped_column_may_hold_anything():
    table = {"odd": [1, "a", {}], "x": [1, 2, 3]}
    assert list(cells(table, drop=["odd"])) == ["x"]
    with pytest.raises(TableError, match="leaves no column"):
        cells(table, drop=["odd", "x"])


def test_a_parquet_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    table = pa.table({"note": ["a" * 2**20]})
    with pq.ParquetWriter(tmp_path / "table", table.schema, compression="zstd") as writer:
        for _ in range(257):
            writer.write_table(table)
    with pytest.raises(TableError, match=r"unpacks to more than 256 MiB.*without compression"):
        cells(tmp_path / "table")


def test_too_many_columns_are_refused():
    with pytest.raises(TableError, match="65,537 columns, and the limit is 65,536"):
        cells(dict.fromkeys(range(65_537), np.zeros(1)))


def test_names_are_gathered_from_every_batch(tmp_path):
    names = ["clerk"] * 20_000 + [None, "actor"]
    pq.write_table(pa.table({"job": names}), tmp_path / "table")
    table = read_table(tmp_path / "table", ReadingOptions(), {})
    assert sorted(table.distinct(table.fields[0]).to_pylist()) == ["", "actor", "clerk"]


@pytest.mark.parametrize("wrap", [pd.DataFrame, pa.Table.from_pandas])
@pytest.mark.parametrize(
    "bins",
    [
        pd.cut([1, 20, 500, 5], [0, 5, 10, 100]),
        pd.cut([1, 20, 500, 5], [-np.inf, 2.5, 10, np.inf], right=False),
        pd.qcut([1, 20, 500, 5], 3),
    ],
)
def test_bins_are_categories_in_their_order(wrap, bins):
    field, found = cells(wrap(pd.DataFrame({"x": bins})))["x"]
    assert field.order == tuple(map(str, bins.categories))
    assert found == ["" if code < 0 else str(bins.categories[code]) for code in bins.codes]


def test_intervals_are_their_text(saved):
    frame = pd.DataFrame({"x": pd.arrays.IntervalArray.from_tuples([(0, 1.5), None, (2, 3)])})
    assert cells(saved(frame))["x"][1] == ["(0.0, 1.5]", "", "(2.0, 3.0]"]
