"""Categories are matched by name, whether or not the names are published."""

import operator
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from described import declared, write
from support import record_requests

import glovebox as gb
from glovebox.ops import categories
from glovebox.ops.gaps import isna, with_gaps
from glovebox.rows.rowwise import RowWise
from glovebox.sealed.names import is_ordered, ranks_of

pytestmark = pytest.mark.filterwarnings("error")

same = np.testing.assert_array_equal
LONG = "a name that is long enough to fill many words"
LEFT = pd.Series(["nurse", "clerk", None, "Zoë", LONG, "clerk", None, "welder"])
RIGHT = pd.Series(["nurse", "baker", None, "Zoë", LONG + "!", "welder", "nurse", None])
FORMAT_1 = Path(__file__).parents[1] / "sealed" / "fixtures" / "v1"
ORDERINGS = [operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture
def load(owner, box):
    def column(cells, **options):
        frame = pd.DataFrame({"before": np.resize(["p", "qq"], len(cells)), "job": cells})
        return box.load(owner.seal(frame, **options), key=owner.key)["job"]

    return column


@pytest.fixture(params=["secret", "published", "one of each"])
def pair(load, request):
    left = load(LEFT, publish_categories=request.param == "published")
    return left, load(RIGHT, publish_categories=request.param != "secret")


def texts(box, column):
    names = np.array([*categories.plain_names(column), "", "(unseen)"], object)
    return names[box.decrypt(column)].tolist()


def test_a_secret_name_is_compared_under_the_default_grant(owner, remote, served):
    job = owner.lend(pd.DataFrame({"job": LEFT}), remote, served)["job"]
    many = ["Zoë", None, *map(str, range(20))]
    found = {name: job == name for name in ("clerk", LONG, "absent", "")}
    found |= {"not": gb.not_equal("clerk", job), "many": categories.is_among(job, many)}
    found |= {"few": categories.is_among(job, ["nurse", "welder", "absent"]), "gaps": isna(job)}
    expected = {name: LEFT.fillna("").eq(name) for name in ("clerk", LONG, "absent", "")}
    expected |= {"not": LEFT.ne("clerk"), "many": LEFT.fillna("Zoë").eq("Zoë")}
    expected |= {"few": LEFT.isin(["nurse", "welder"]), "gaps": LEFT.isna()}
    remote.export(found, path := owner.path())
    for name, array in owner.open(path).items():
        same(array, expected[name], name)
    assert categories.plain_names(job) is None
    with pytest.raises(gb.PolicyError):
        remote.decrypt(categories.names_of(job).codes_of(["clerk"]))


def test_two_tables_are_compared_by_name(box, pair):
    for compare in operator.eq, operator.ne, *ORDERINGS:
        same(box.decrypt(compare(*pair)), compare(LEFT, RIGHT), compare.__name__)


@pytest.mark.parametrize("publish", [False, True])
def test_a_name_is_compared_in_order(box, load, publish):
    job = load(LEFT, publish_categories=publish)
    for compare, name in zip(ORDERINGS, ["clerk", "nurse", "d", "nursery"], strict=True):
        same(box.decrypt(compare(job, name)), compare(LEFT, name))
    same(box.decrypt(gb.less("d", job)), LEFT.gt("d"))


def test_one_numbering_gives_one_name_one_code(box, pair):
    both = gb.concatenate(categories.unified(pair))
    expected = pd.concat([LEFT, RIGHT], ignore_index=True)
    assert texts(box, both) == expected.fillna("").tolist()
    assert len(set(box.decrypt(both))) == expected.nunique(dropna=False)
    same(
        box.decrypt(gb.argsort(categories.order_key(both))),
        expected.sort_values(kind="stable").index,
    )
    listed, in_use = categories.all_categories(both)
    found = np.array(texts(box, listed))[slice(None) if in_use is None else box.decrypt(in_use)]
    assert found.tolist() == [*sorted(expected.dropna().unique()), ""]


def test_a_category_equals_the_id_of_its_name(box, load):
    ids = load(RIGHT, id=["job"])
    for job in load(LEFT), load(LEFT, publish_categories=True):
        same(box.decrypt([job == ids, ids != job]), [LEFT.eq(RIGHT), LEFT.ne(RIGHT)])


@pytest.mark.parametrize("publish", [False, True])
def test_an_ordered_column_keeps_its_order(box, load, publish):
    levels = pd.CategoricalDtype(["low", "middle", "high"], ordered=True)
    first = pd.Series(["high", "low", None, "middle"], dtype=levels)
    second = pd.Series(["middle", "high", "low", "middle"], dtype=levels)
    a, b = (load(cells, publish_categories=publish) for cells in (first, second))
    same(box.decrypt([a < "high", a >= b]), [first < "high", first >= second])
    order = gb.argsort(categories.order_key(categories.filled(a, "absent")))
    assert box.decrypt(order).tolist() == [1, 3, 0, 2]
    if publish:
        with pytest.raises(gb.ShapeError, match="did you mean 'high'"):
            gb.less(a, "hihg")
    else:
        assert not box.decrypt(a < "hihg").any()


@pytest.mark.parametrize("publish", [False, True])
def test_numbers_that_were_sealed_as_categories(box, load, publish):
    first, second = [10, 2, -3, 2, 100], [9.5, 2, -20, np.nan, 11]
    a, b = (load(x, categorical=["job"], publish_categories=publish) for x in (first, second))
    same(box.decrypt(categories.is_among(a, [2, 100.0])), np.isin(first, [2, 100]))
    same(box.decrypt([a < "9", a == b]), [np.less(first, 9), np.equal(first, second)])
    for column, cells in (a, first), (gb.concatenate(categories.unified([a, b])), first + second):
        same(box.decrypt(gb.argsort(categories.order_key(column))), np.argsort(cells, stable=True))


@pytest.mark.parametrize(
    "names", [["", "1", "10", "2"], ["-1", "-2.5", "0"], ["1", "10", "2x"], ["2", "10", ""], [""]]
)
def test_the_owner_and_the_host_order_names_alike(box, owner, names):
    column, codes, _ = declared(names, names)
    secret = type(column)(**vars(column) | {"category_names": None})
    own = categories.names_of(box.load(write(owner, x=(secret, codes, names)), key=owner.key)["x"])
    assert box.decrypt(own.ranks()).tolist() == ranks_of(names)
    assert box.decrypt(own.ordered()) == is_ordered(names)


@pytest.mark.parametrize("name", ["clerk", "unknown"])
def test_gaps_are_filled_with_a_name(box, pair, name):
    for job, cells in zip(pair, (LEFT, RIGHT), strict=True):
        present = np.arange(8) != 0
        found = categories.filled(with_gaps(job, box.encrypt(present)), name)
        expected = cells.where(present).fillna(name)
        assert texts(box, found) == expected.tolist()
        assert len(set(box.decrypt(found))) == expected.nunique()
        same(box.decrypt(found == name), expected.eq(name))


def test_a_column_without_a_missing_category_can_get_gaps(box, load):
    job = load(["b", "a", "c"])
    for gappy in with_gaps(job, box.encrypt([True, False, True])), job[box.encrypt([0, 7, 2])]:
        found = [isna(gappy), gappy == "", gappy == "a", gappy == gappy, gappy < "z"]
        same(box.decrypt(found), [[0, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1], [1, 0, 1]])
        assert box.decrypt(categories.name_key(gappy))[1].tolist() == [0, 0]


def test_an_unseen_name_is_no_gap_and_equals_nothing(box, owner, load):
    like = owner.seal({"job": ["a", "c"]})
    job = box.load(owner.seal({"job": ["new", "c", "a"]}, like=like), key=owner.key)["job"]
    other = load(["new", "c", "b"])
    found = [isna(job), job == "new", job == job, job == other, job != other]
    same(box.decrypt(found), [[0, 0, 0], [0, 0, 0], [0, 1, 1], [0, 1, 0], [1, 0, 1]])
    assert texts(box, categories.unified([other, job])[1]) == ["(unseen)", "c", "a"]
    assert box.decrypt(gb.argsort(categories.order_key(job))).tolist() == [2, 1, 0]


def test_format_1_compares_with_a_name_and_refuses_to_match_tables(box, load):
    path, key = FORMAT_1 / "table.sealed", FORMAT_1 / "owner.key"
    table, opened = box.load(path, key=key), gb.owner.open(path, key)
    (name, *_) = (c.name for c in table.schema.values() if c.categories and not c.category_names)
    column, cells = table[name], opened[name]
    assert texts(box, column) == cells.tolist()
    for text in {*cells, "", max(cells)[:-1], max(cells) + "x"}:
        same(box.decrypt(column == text), cells == text)
    with pytest.raises(gb.UnsupportedError, match="seal it again"):
        categories.unified([column, load(LEFT)])


def test_a_private_run_refuses_secret_names(owner, remote, served):
    job = owner.lend(pd.DataFrame({"job": LEFT}), remote, served, epsilon=1, delta=1e-5)["job"]
    with pytest.raises(gb.UnsupportedError, match=r"secret category names.*--schema"):
        RowWise([job == "clerk"]).of_one_table()


def test_names_reach_the_enclave_only_when_a_program_needs_them(box, load, monkeypatch):
    a, b = load(LEFT), load(RIGHT)
    requests = record_requests(box, monkeypatch)
    unused = [a == "clerk", a < b, categories.filled(a, "x")]
    box.decrypt(a)
    assert "names" not in {request["type"] for request in requests}
    box.decrypt(unused[0])
    assert "names" in {request["type"] for request in requests}


def test_damaged_names_stop_a_load(owner, box):
    path = owner.seal({"job": ["clerk"]})
    data = bytearray(path.read_bytes())
    data[2000] ^= 1
    for content, message in (data, "altered or damaged"), (data[:2000], "cut short"):
        path.write_bytes(content)
        with pytest.raises(gb.IntegrityError, match=message):
            box.load(path, key=owner.key)


def test_more_names_than_the_enclave_holds_are_compared(cramped, small):
    cells = np.array([f"C{n:06}" for n in range(200_000)], object)
    name = cramped.load(small, cramped.owner.seal({"name": cells}))["name"]
    wanted = cells[[0, 52_428, 199_999]]
    found = cramped.exported(small, among=categories.is_among(name, wanted), gaps=isna(name).sum())
    same(cells[found["among"]], wanted)
    assert found["gaps"] == 0
