import numpy as np
import pytest
from described import ids, numbers, write

import glovebox as gb

OURS = np.array(["C0030", "17", "", "a long id, number 1", "a long id, number 2"], object)
THEIRS = np.array(["a long id, number 2", "c0030", "", "17"], object)


@pytest.fixture
def tables(owner, box):
    """The first has room for only 8 bytes of each id."""
    paths = write(owner, id=ids(OURS), x=numbers(range(5))), write(owner, id=ids(THEIRS, 24))
    return [box.load(path, key=owner.key) for path in paths]


def test_ids_match_across_tables_and_missing_ones_match_none(tables, box):
    ours, theirs = (table["id"] for table in tables)
    expected = (OURS[:, None] == THEIRS) & (THEIRS != "")
    found = box.decrypt([ours[:, None] == theirs, ours[:, None] != theirs, ours == ours[4]])
    np.testing.assert_array_equal(found[0], expected, strict=True)
    np.testing.assert_array_equal(found[1], ~expected, strict=True)
    assert found[2].tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("plain", "rows"),
    [("C0030", [0]), (17, [1]), ("", [2]), (OURS[3], [3]), ("a long i", []), (OURS[::-1], [2])],
)
def test_ids_match_plain_text(tables, box, plain, rows):
    column = tables[0]["id"]
    for found in box.decrypt([column == plain, plain == column, ~np.not_equal(column, plain)]):
        assert np.flatnonzero(found).tolist() == rows


@pytest.mark.parametrize("declared", [False, True])
def test_an_id_matches_the_text_that_it_was_sealed_from(owner, box, tmp_path, declared):
    texts = ["Zo\u00eb", "Rene\u0301", " 007 ", "x" * 2000]
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["id,n", *(f"{t},1" for t in texts)]), "utf-8"
    )
    fields = [{"name": "id", "type": "string"}, {"name": "n", "type": "integer"}]
    options = {"id": ["id"], "schema": {"fields": fields} if declared else None}
    first, second = (
        box.load(owner.seal(source, **options), key=owner.key)["id"]
        for source in (path, {"id": texts, "n": [1] * 4})
    )
    assert (
        np.array(box.decrypt([first == texts, second == texts, first == second])).tolist()
        == [[True] * 4] * 3
    )


def test_ids_of_two_widths_are_joined_and_a_cut_one_shows_its_hash(tables, box, owner):
    box.export({"id": gb.concatenate([table["id"] for table in tables])}, path := owner.path())
    texts = owner.open(path)["id"].tolist()
    assert texts[:3] + texts[5:] == [*OURS[:3], *THEIRS]
    assert texts[3] != texts[4]
    assert [(text[:11], len(text)) for text in texts[3:5]] == [("a long i...", 43)] * 2


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda t: t["id"] + 1, "only be compared"),
        (lambda t: t["id"] < t["id"], "only be compared"),
        (lambda t: gb.argsort(t["id"]), "no order"),
        (lambda t: t["id"] == t["x"], "--id"),
        (lambda t: t["id"] == 1.5, "plain text"),
        (lambda t: t[["x", "id"]], "Take them alone"),
        (lambda t: t.features(["x", "id"]), "'id' holds ids"),
    ],
)
def test_ids_are_not_numbers(tables, mistake, complaint):
    with pytest.raises(gb.Error, match=complaint):
        mistake(tables[0])


def test_the_ids_of_a_streamed_table_are_compared_in_pieces(cramped, small):
    texts = np.array([f"C{n % 50_000}" for n in range(200_000)], object)
    table = cramped.load(small, write(cramped.owner, id=ids(texts)), open=True)
    assert small.decrypt((table["id"] == "C49999").sum()) == 4
