"""Codes and scalings of tables that were sealed apart are matched by name, or warned of."""

import numpy as np
import pytest
from described import declared, numbers, write

import glovebox as gb
from glovebox.owner.opening import convert

pytestmark = pytest.mark.filterwarnings("error")

NORTH = {"job": ["clerk", "nurse", "welder"], "pay": [1.0, 2.0, 3.0]}
SOUTH = {"job": ["actor", "nurse", "clerk"], "pay": [5.0, 7.0, 9.0]}
MIXES = {
    "as floats": lambda a, b: a["job"].astype("float32") == b["job"].astype("float32"),
    "concatenate": lambda a, b: gb.concatenate([a["job"], a["job"], b["job"]]),
    "stack": lambda a, b: np.stack([a["job"], b["job"]], 1),
    "matrices": lambda a, b: gb.concatenate([a[["pay", "job"]], b[["pay", "job"]]]),
    "where": lambda a, b: gb.where(a["pay"] > 1, a["job"], b["job"]),
    "one-hot": lambda a, b: gb.concatenate([a.features(["job"]), b.features(["job"])]),
    "scaled": lambda a, b: gb.concatenate([a.features(["pay"]), b.features(["pay"])]),
    "distances": lambda a, b: a.features(["pay"]) - b.features(["pay"]).T,
    "products": lambda a, b: a.features(["job", "pay"]) @ b.features(["job", "pay"]).T,
}


@pytest.fixture
def load(owner, box):
    return lambda *paths: [box.load(path, key=owner.key) for path in paths]


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
@pytest.mark.parametrize("second", [SOUTH, NORTH], ids=["other names", "the same names"])
def test_tables_sealed_apart_warn_whatever_their_secret_names(owner, load, mix, second):
    with pytest.warns(UserWarning, match="--schema") as caught:
        mix(*load(owner.seal(NORTH), owner.seal(second)))
    assert [warning.filename for warning in caught] == [__file__]
    assert "--like" in str(caught[0].message)


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
def test_tables_sealed_like_one_another_do_not(owner, load, box, mix):
    first = owner.seal(NORTH)
    second = owner.seal(SOUTH, like=first)
    a, b, c, again = load(first, second, owner.seal(SOUTH, like=second), first)
    np.testing.assert_array_equal(*box.decrypt([mix(a, b), mix(again, c)]))
    mix(b, c)


def test_nor_do_tables_with_one_schema(owner, load, box):
    jobs = ["welder", "nurse", "clerk", "actor"]
    a, b = load(
        *(
            write(owner, job=declared(jobs, t["job"]), pay=numbers(t["pay"], range=(0, 10)))
            for t in (NORTH, SOUTH)
        )
    )
    pooled = gb.concatenate([t.features(["job", "pay"], "schema") for t in (a, b)])
    box.export({"x": pooled, "job": gb.concatenate([a["job"], b["job"]])}, path := owner.path())
    opened = owner.open(path)
    assert opened["job"].tolist() == NORTH["job"] + SOUTH["job"]
    np.testing.assert_allclose(opened["x"][:, -1] * 10, NORTH["pay"] + SOUTH["pay"], rtol=1e-6)
    with pytest.warns(UserWarning, match='ranges="schema"'):
        MIXES["scaled"](a, b)


def test_published_names_are_matched_by_name(owner, load, box):
    a, b = load(*(owner.seal(t, publish_categories=True) for t in (NORTH, SOUTH)))
    expected = np.array(NORTH["job"])[:, None] == np.array(SOUTH["job"])
    np.testing.assert_array_equal(box.decrypt(a["job"][:, None] == b["job"]), expected)
    np.testing.assert_array_equal(box.decrypt(b["job"] != a["job"][:, None]), ~expected)
    assert box.decrypt(b["job"] == "clerk").tolist() == [False, False, True]
    with pytest.raises(gb.ShapeError, match="did you mean 'clerk'"):
        gb.equal(b["job"], "Clerk")


def test_codes_that_were_mixed_do_not_open_as_names(owner, load, box):
    with pytest.warns(UserWarning, match="--schema"):
        mixed = MIXES["concatenate"](*load(owner.seal(NORTH), owner.seal(SOUTH)))
    box.export({"job": mixed}, path := owner.path())
    assert owner.open(path)["job"].tolist() == [0, 1, 2, 0, 1, 2, 0, 2, 1]


def test_columns_of_one_table_have_codes_of_their_own(owner, box):
    table = owner.lend({"home": ["a", "b"], "work": ["b", "c"]}, box)
    assert box.decrypt(table["home"][::-1] == table["work"]).tolist() == [True, False]
    assert box.decrypt(table["home"] * 2 + table["work"]).tolist() == [0, 3]
    assert box.decrypt(gb.stack([table["home"], table["work"]])).tolist() == [[0, 1]] * 2


@pytest.mark.parametrize("opener", [gb.owner.open, convert])
def test_a_result_of_two_owners_tables_says_why_neither_opens_it(owner, box, opener):
    gb.owner.keygen(other := owner.path())
    gb.owner.seal(SOUTH, other, south := owner.path())
    a, b = box.load(owner.seal(NORTH), key=owner.key), box.load(south, key=other)
    box.export({"pay": gb.concatenate([a["pay"][:2], b["pay"]])}, path := owner.path())
    output = path.with_suffix(".csv")
    for key in owner.key, other:
        with pytest.raises(gb.IntegrityError, match=r"depends on 2 tables.*glovebox approve"):
            opener(path, key, output)
    assert not output.exists()
