"""`gb.concat` gives what pandas's does."""

import numpy as np
import pandas as pd
import pytest
from described import declared, ids, numbers, write
from tables import assert_same, opened, sealed, visits

import glovebox as gb
from glovebox.core.secret import node_of
from glovebox.owner import legends as owners_legends

pytestmark = pytest.mark.filterwarnings("error")


def two_frames(rows=40):
    north, south = visits(rows), visits(rows + 7, seed=1)
    south = south.assign(ward=south["ward"].replace({"east": "annex"}), age=south["age"] + 0.5)
    extra = {"shift": np.resize(["late", "early"], rows + 7), "beds": np.arange(rows + 7)}
    return north, south.drop(columns=["sick", "who"]).assign(**extra).iloc[:, ::-1]


@pytest.fixture(params=[False, True], ids=["secret", "published"])
def pair(owner, box, request):
    north, south = two_frames()
    options = {"publish_categories": request.param}
    paths = sealed(owner, north, **options), owner.seal(south, **options)
    return [box.load(path, key=owner.key) for path in paths]


def expected_of(frames, **options):
    found = pd.concat(frames, **options)
    return found.astype({"sick": float}) if "sick" in found else found


@pytest.mark.parametrize("join", ["outer", "inner"])
def test_columns_are_matched_by_name(owner, box, pair, join):
    pooled, expected = gb.concat(pair, join=join), expected_of(two_frames(), join=join)
    assert_same(opened(owner, box, pooled), expected)
    assert_same(box.decrypt(pooled), expected)


def test_filters_are_kept_and_tables_may_repeat(owner, box, pair):
    def chain(concat, north, south):
        first = concat([north[north["age"] > 40], south])
        return concat([south[south["ward"] == "annex"], first, north]).fillna({"ward": "none"})

    assert_same(opened(owner, box, chain(gb.concat, *pair)), chain(expected_of, *two_frames()))


def test_one_name_is_one_group_and_one_feature(box, pair):
    pooled, expected = gb.concat(pair), expected_of(two_frames())
    found = box.decrypt(pooled.groupby("ward").agg(kg=("kg", "mean")))
    assert_same(found.reset_index(), expected.groupby("ward")[["kg"]].mean().reset_index())
    order = box.decrypt(pooled.sort_values(["ward", "row"]))
    assert_same(order, expected.sort_values(["ward", "row"], kind="stable"))
    hot, same = (
        box.decrypt(pooled.features(["ward"])),
        pd.get_dummies(expected["ward"], dummy_na=True),
    )
    np.testing.assert_array_equal(hot @ hot.T, same.to_numpy(int) @ same.to_numpy(int).T)


def test_ids_of_two_widths_dates_beside_times_and_a_shared_range(owner, box):
    long, day = "an id of more than eight bytes", 86400
    first = {"id": ids(["a"]), "at": numbers([day], temporal="date")}
    second = {"id": ids([long], 40), "at": numbers([1.5], temporal="datetime")}
    shared = {"x": numbers([5], range=(0, 10)), "size": declared(["s", "l"], "l")}
    tables = [box.load(write(owner, **own, **shared), key=owner.key) for own in (first, second)]
    pooled = gb.concat(tables)
    found = opened(owner, box, pooled)
    assert found["id"].tolist() == ["a", long]
    assert found["at"].tolist() == list(pd.to_datetime([day, 1.5], unit="s"))
    assert box.decrypt(pooled.features(["x", "size"], "schema")).tolist() == [[0.5, 0, 1]] * 2


def test_tables_larger_than_the_enclave(cramped, small):
    north, south = two_frames(30_000)
    paths = sealed(cramped.owner, north), cramped.owner.seal(south)
    first, second = (cramped.load(small, path) for path in paths)
    pooled = gb.concat([first[first["age"] < 60], second])
    assert node_of(pooled["kg"]).streamed
    assert_same(
        opened(cramped.owner, small, pooled), expected_of([north[north["age"] < 60], south])
    )


def test_a_joint_result_holds_only_the_names_of_its_rows(owner, box, monkeypatch):
    cells = {"job": ["kept name", "dropped name"], "town": ["other column"] * 2, "n": [1, 2]}
    tables = [owner.lend(cells, box), owner.lend(cells | {"job": ["x", "dropped too"]}, box)]
    pooled = gb.concat(tables)
    box.export({"job": pooled[pooled["n"] == 1]["job"]}, path := owner.path())
    legends, read = [], owners_legends._read
    monkeypatch.setattr(owners_legends, "_read", lambda x, at: legends.append(x) or read(x, at))
    assert owner.open(path)["job"].tolist() == ["kept name", "x"]
    text = b"".join(legend.whole().tobytes() for legend in legends)
    assert b"kept name" in text
    assert b"dropped" not in text
    assert b"other" not in text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: gb.concat([]), "a list of tables"),
        (lambda a: gb.concat(a), "a list of tables"),
        (lambda a: gb.concat([a["age"], a["age"]]), "gb.concatenate"),
        (lambda a: gb.concat([a, a], axis=1), "merge or assign"),
        (lambda a: gb.concat([a, a], keys="ab"), "keys"),
        (lambda a: gb.concat([a, a], join="left"), "inner"),
        (lambda a: gb.concat([a, a.assign(who=a["ward"])]), "'who' holds ids.*categories"),
        (lambda a: gb.concat([a, a.assign(seen=a["kg"])]), "'seen' holds dates.*numbers"),
    ],
)
def test_mistakes_are_refused(owner, box, call, message):
    with pytest.raises(gb.Error, match=message):
        call(box.load(sealed(owner, visits(8)), key=owner.key))
