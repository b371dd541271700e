"""An export of filtered values opens with their kept rows, and holds nothing of the others."""

import numpy as np
import pandas as pd
import pytest
from streamed import COLUMNS

import glovebox as gb
from glovebox.ops.masks import masked
from glovebox.owner import decoding, kept_rows
from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.opening import convert
from glovebox.rows import exporting
from glovebox.sealed.description import MASK

FRAME = pd.DataFrame(
    {
        "id": [f"p{n}" for n in range(8)],
        "job": ["nurse", "clerk", "cook", "clerk"] * 2,
        "day": pd.date_range("2024-01-01 09:30", periods=8),
        "age": np.arange(20, 100, 10),
        "pay": np.arange(8) + 0.5,
    }
)


@pytest.fixture
def table(owner, remote, served):
    sealed = owner.seal(FRAME, id=["id"])
    return remote.load(sealed, grant=owner.grant(sealed, served))


@pytest.fixture
def exported(owner, remote):
    def export(values):
        remote.export(values, path := owner.path())
        return path

    return export


@pytest.mark.parametrize("age", [45, 0, 200], ids=["some", "all", "none"])
def test_every_format_has_the_kept_rows(table, owner, exported, tmp_path, age):
    path = exported({name: masked(table[name], table["age"] > age) for name in table})
    expected = FRAME[FRAME["age"] > age].astype(str).to_dict("list")
    readers = {
        "csv": pd.read_csv,
        "parquet": pd.read_parquet,
        "npz": lambda file: pd.DataFrame(dict(np.load(file))),
    }
    for suffix, read in readers.items():
        convert(path, owner.key, output := tmp_path / f"out.{suffix}")
        assert read(output).astype(str).to_dict("list") == expected
    assert pd.DataFrame(owner.open(path)).astype(str).to_dict("list") == expected


def test_the_file_holds_nothing_of_dropped_rows(table, owner, exported, monkeypatch):
    path = exported({name: masked(table[name], table["age"] > 45) for name in table})
    monkeypatch.setattr(kept_rows.KeptRows, "of", lambda self, array: array)
    monkeypatch.setattr(decoding, "_decoded", lambda array, content: array)
    stored = owner.open(path)
    assert list(stored) == list(FRAME)
    assert stored.pop("job").tolist() == ["", "", "", *FRAME["job"][3:]]
    for array in stored.values():
        assert not array[:3].any()
        assert array[3:].any()


def test_values_with_different_masks_line_up_as_in_a_data_frame(table, owner, exported):
    def values(t, cut):
        old, poor = t["age"] > 65, t["pay"] < 2
        return {"old": cut(t["age"], old), "poor": cut(t["pay"], poor), "id": cut(t["id"], old)}

    for more in ([], ["pay"]):
        ours = values(table, masked) | {name: table[name] for name in more}
        found = owner.open(exported(ours | {"mean": ours["old"].mean()}))
        assert found.pop("mean") == 80
        expected = pd.DataFrame(values(FRAME, lambda x, keep: x[keep]) | dict(FRAME[more]))
        assert found.pop("id").tolist() == expected.pop("id").fillna("").tolist()
        pd.testing.assert_frame_equal(pd.DataFrame(found), expected.reset_index(drop=True))


def test_rows_on_another_axis_are_refused(table, exported):
    with pytest.raises(gb.UnsupportedError, match=r"gb\.transpose"):
        exported({"wide": masked(table[["age", "pay"]], table["age"] > 45).T})


@pytest.mark.parametrize("contents", [[MASK, None, None], [None, MASK, MASK]])
def test_a_mask_of_numbers_or_a_second_mask_is_malformed(
    table, owner, exported, monkeypatch, contents
):
    describe = exporting.describe_result
    monkeypatch.setattr(exporting, "describe_result", lambda _: describe(contents))
    path = exported({"a": table["age"], "b": table["age"] > 1, "c": table["age"] > 2})
    with pytest.raises(gb.IntegrityError):
        owner.open(path)


def test_any_run_of_elements_can_be_read(monkeypatch):
    monkeypatch.setattr(kept_rows, "_STRETCH", 4)
    monkeypatch.setattr(kept_rows, "_ELEMENTS", 7)
    keep = np.isin(np.arange(30), [1, 2, 3, 4, 17, 19, 29])
    cells = np.arange(90).reshape(30, 3)
    shown = kept_rows.KeptRows(LazyArray.of(keep)).of(LazyArray.of(cells))
    for start in range(22):
        for stop in range(start, 22):
            assert shown.read(start, stop).tolist() == cells[keep].ravel()[start:stop].tolist()


def test_it_streams(cramped, small):
    table = cramped.load(small)
    found = cramped.exported(small, **{n: masked(table[n], table["flag"]) for n in ("x", "town")})
    for name, array in found.items():
        np.testing.assert_array_equal(array, COLUMNS[name][COLUMNS["flag"]])
