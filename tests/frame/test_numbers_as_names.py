"""A number that is compared with categories is a code. One that seems meant as a name warns."""

import numpy as np
import pytest
from described import declared, write

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("error")

GRADES = ["01", "02", "10"]


@pytest.fixture
def table(owner, box):
    path = write(owner, grade=declared(GRADES, GRADES), job=declared(list("abc"), "cab"))
    return box.load(path, key=owner.key)


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        (lambda t: t["grade"] == 10, "'10' has code 2.*== '10'"),
        (lambda t: t["grade"][:2] != 1, "'01' has code 0.*== '01'"),
        (lambda t: np.float32(2) <= t["grade"], "'02' has code 1"),
        (lambda t: gb.equal(t["grade"][:, None], [0, 10]), "'10' has code 2"),
        (lambda t: t["job"] == 3, "0 to 2, and 3 is none.*== 'a'"),
        (lambda t: t["job"] == 0.5, "0.5 is none"),
        (lambda t: t["job"] > 50, "50 is none"),
    ],
)
def test_a_number_that_is_no_code_or_spells_a_name_warns(table, compare, message):
    with pytest.warns(UserWarning, match=message) as caught:
        compare(table)
    assert [warning.filename for warning in caught] == [__file__]


def test_codes_and_names_do_not(table, box):
    grade, job = table["grade"], table["job"]
    found = [grade == "10", grade + 0 == 2, job == 1, job == -1, job < 3, job > 1.5]
    assert np.sum(box.decrypt(found), 1).tolist() == [1, 1, 1, 0, 3, 1]
    for hot in table.features(["grade"]), gb.one_hot(grade, 11), grade[:, None] == np.arange(3):
        np.testing.assert_array_equal(box.decrypt(hot)[:, :3], np.eye(3))


def test_secret_names_decide_no_warning(owner, box):
    for names in ["1x", "2x"], ["1", "x"]:
        codes = owner.lend({"grade": names}, box)["grade"]
        assert box.decrypt(codes == 1).tolist() == [False, True]
        with pytest.warns(UserWarning, match="2 is none.*== '2'"):
            gb.equal(codes, 2)
