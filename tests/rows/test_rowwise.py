"""The host's analysis of which rows depend on which."""

import numpy as np
import pytest
from support import people

import glovebox as gb
from glovebox.rows.feed import Feed
from glovebox.rows.row_rules import as_array
from glovebox.rows.rowwise import RowWise

RANDOM = np.random.default_rng(0)
COLUMNS = {**people(12), "grid": RANDOM.normal(size=(12, 4, 4))}
SQUARE = RANDOM.normal(size=(12, 12))
RANGES = {"age": (0, 100)}

ROW_WISE = {
    "features": lambda t: t.features(["age", "job"], ranges=RANGES),
    "stacked": lambda t: gb.where(t["age"][:, None] > 40, t[["age", "hours"]], 0.5),
    "product": lambda t: t["grid"] @ SQUARE[:4],
    "product from the left": lambda t: (SQUARE[:, :2] @ t[["age", "hours"]].T).T,
    "stacks of matrices": lambda t: gb.linalg.inv(t["grid"] @ t["grid"].mT + np.eye(4)),
    "within a row": lambda t: gb.nn.softmax(t["grid"].cumsum(1)).max(2)[:, ::-1],
    "flattened": lambda t: gb.exp(t["grid"].reshape(-1, 4)).reshape(len(t), 16).argmax(1),
    "lookup": lambda t: gb.take(SQUARE, t["job"], axis=0),
    "chosen columns": lambda t: t["grid"][:, [3, 0]],
    "padded": lambda t: gb.pad(t["grid"], [(0, 0), (1, 1), (0, 2)]),
    "convolved": lambda t: gb.nn.conv2d(t["grid"][..., None], np.ones((3, 3, 1, 2)), 1, "SAME"),
    "sliced": lambda t: (t["age"] * t["hours"])[::-1][1::2],
    "chosen rows": lambda t: t["grid"][[5, 0, 5, 2]][1:],
    "one row": lambda t: t["grid"][3:4] + np.ones((1, 4, 4)) * 0,
    "split": lambda t: t.split(0.9, seed=1)[0].split(0.8, seed=2)[0][["age", "job"]][2:],
}
MIXING = {
    "op sum": lambda t: t["hours"] - gb.mean(t["hours"]),
    "op cumsum": lambda t: t["hours"].cumsum(),
    "op matmul": lambda t: SQUARE @ t[["age", "hours"]],
    "op slice": lambda t: t["hours"] - t["hours"][0],
    "op concatenate": lambda t: gb.concatenate([t["age"], t["rich"]]),
    "op reshape": lambda t: t["grid"].reshape(24, 8),
    "op transpose": lambda t: t["grid"].transpose(1, 0, 2),
    "op gather": lambda t: t["hours"][t["job"]],
    "op argsort": lambda t: gb.argsort(t["hours"]),
    "several stored rows": lambda t: t["hours"][1:] - t["hours"][:-1],
    'public `ranges`.*ranges="schema"': lambda t: t.features(["age"]),
}


@pytest.fixture
def table(owner, box):
    return owner.lend(COLUMNS, box)


@pytest.mark.parametrize("make", [*ROW_WISE.values(), *MIXING.values()], ids=[*ROW_WISE, *MIXING])
def test_any_batch_equals_those_rows_of_the_whole(table, box, make):
    secret = make(table)
    positions = RANDOM.integers(0, len(secret), 6)
    (batch,) = Feed(box._runtime, RowWise([secret])).open(positions).take(0, (2, 3))
    expected = box.decrypt(secret)[positions.reshape(2, 3)]
    np.testing.assert_allclose(
        box.decrypt(box._runtime.stored(batch)), expected, 1e-12, strict=True
    )


@pytest.mark.parametrize("name", [name for name in ROW_WISE if name != "one row"])
def test_one_stored_row_gives_one_row(table, box, name):
    plan = RowWise([secret := ROW_WISE[name](table)])
    source, columns, rows = plan.of_one_table()
    stored = [box._runtime.stored(handle) for handle in source.resident(columns)]
    found = [plan.record(1, [c[row : row + 1] for c in stored])[0] for row in as_array(rows)]
    np.testing.assert_allclose(*box.decrypt([gb.concatenate(found), secret]), 1e-12)


@pytest.mark.parametrize("cause", MIXING)
def test_what_mixes_rows_is_named(table, cause):
    with pytest.raises(gb.UnsupportedError, match=cause):
        RowWise([MIXING[cause](table)]).of_one_table()


def test_a_plain_array_may_go_with_the_rows(table):
    assert RowWise([table["hours"] + SQUARE[0]]).of_one_table().columns == [1, None]


def test_two_tables_are_not_one_and_computed_values_can_be_seen_through(owner, table, box):
    with pytest.raises(gb.UnsupportedError, match="one sealed table"):
        RowWise([table["age"], owner.lend(COLUMNS, box)["age"]]).of_one_table()
    computed = box.compute(table["hours"] * 2)
    assert RowWise([computed]).leaves[0].value._node is computed._node
    assert RowWise([computed], through_computed=True).of_one_table().columns == [1]
