"""`table.synthesize` on a real enclave, with planted relations.

At `SHARP`, a count's noise is about a row, so only sampling moves a share. Each share is of 1,000
rows or more, and may be off by 0.1. By Hoeffding's bound, that fails with a chance of 4e-9.
"""

import sys

import numpy as np
import pandas as pd
import pytest
import streamed
from declared_table import field, seal_declared
from support import Owner, Served
from texts import like_bert, saved

import glovebox as gb
from glovebox.owner.schemas.from_header import table_header
from glovebox.training.measurements import PrivateCall

SHARP, ONE = gb.Privacy(200, 1e-6), gb.Privacy(1, 1e-6)
ROWS, JOBS = 8000, ["nurse", "clerk", "welder", "pilot"]
FIELDS = [
    field("who", "string", **{"glovebox:role": "id"}),
    field("age", "integer", True, (0, 120)),
    field("kids", "integer", bounds=(0, 20)),
    field("gain", "number", bounds=(0, 1e6)),
    field("job", "string", categories=JOBS),
    field("smokes", "boolean"),
    field("day", "date", bounds=("2020-01-01", "2030-01-01")),
    field("month", "yearmonth", True, ("2000-01", "2030-01")),
    field("rich", "boolean", True),
]


def planted(rows=ROWS):
    random = np.random.default_rng(0)

    def gappy(values):
        return pd.Series(values).mask(random.random(rows) < 0.2)

    age, smokes = random.integers(20, 60, rows), random.random(rows) < 0.5
    is_nurse = random.random(rows) < 0.5
    frame = {
        "who": [f"real {row // 4}" for row in range(rows)],
        "age": age,
        "kids": gappy(np.where(age < 40, 0, random.integers(1, 4, rows))),
        "gain": random.lognormal(6, 1, rows) * (random.random(rows) < 0.3),
        "job": pd.Series(np.where(is_nurse, "nurse", random.choice([*JOBS[1:3], None], rows))),
        "smokes": smokes,
        "day": gappy(np.datetime64("2021-01-01") + random.integers(0, 365, rows)),
        "month": (np.datetime64("2005-01") + random.integers(0, 240, rows)).astype(str),
        "rich": smokes ^ is_nurse,
    }
    return pd.DataFrame(frame)


REAL = planted()


def about(share):
    return pytest.approx(share, abs=0.1)


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    return Owner(tmp_path_factory.mktemp("synthesis"))


@pytest.fixture(scope="module")
def sealed(holder):
    return seal_declared(holder, REAL, FIELDS)


@pytest.fixture(scope="module")
def table(box, holder, sealed):
    return box.load(sealed, key=holder.key)


@pytest.fixture(scope="module")
def fake(table):
    return table.synthesize(privacy=SHARP, label="rich")


@pytest.fixture
def lent(remote, served, owner):
    sealed = seal_declared(owner, REAL[:400], FIELDS)
    return remote.load(sealed, grant=owner.grant(sealed, served, epsilon=1.5, delta=1e-5))


def test_relations_are_kept(fake):
    assert np.mean(fake["rich"] == (fake["smokes"] == 1) ^ (fake["job"] == "nurse")) == about(1)
    known = fake.dropna(subset="kids")
    assert np.mean((known["kids"] == 0) == (known["age"] < 40)) == about(1)
    assert np.mean(fake["rich"] == fake["smokes"]) == about(0.5)


def test_each_column_keeps_its_distribution(fake):
    assert dict(fake.isna().mean()) == about(dict(REAL.isna().mean()))
    assert np.mean(fake["gain"] == 0) == about(0.7)
    gains = fake["gain"][fake["gain"] > 0]
    assert np.mean(gains < np.exp(5)) == about(0.16)
    assert np.mean(gains < np.exp(7)) == about(0.84)
    assert np.mean(gains % 1 > 0) == about(1)
    assert np.mean(fake["day"].dropna().dt.year == 2021) == about(1)
    assert np.mean(fake["day"].dropna().dt.day > 15) == about(0.5)
    assert set(fake["month"].dt.day) == {1}
    assert np.mean(fake["job"] == "pilot") == about(0)


@pytest.mark.filterwarnings("error")
def test_the_rows_seal_under_the_same_schema_and_come_back_unchanged(
    box, holder, sealed, table, fake
):
    assert len(fake) == ROWS
    assert fake["who"].is_unique
    assert not fake["who"].isin(REAL["who"]).any()
    assert dict(fake.dtypes) == dict(box.decrypt(table).dtypes)
    for again in seal_declared(holder, fake, FIELDS), holder.seal(fake, schema=sealed):
        assert table_header(again).columns == table_header(sealed).columns
        pd.testing.assert_frame_equal(box.decrypt(box.load(again, key=holder.key)), fake)


def test_a_filtered_and_derived_table(table):
    young = table[table["age"] < 30].loc[:, ["age", "job"]]
    young = young.assign(months=young["age"] * 12, band=gb.cut(young["age"], [0, 24, 120]))
    fake = young.synthesize(privacy=SHARP, label="months", ranges={"months": (0, 1440)})
    assert len(fake) == pytest.approx(np.sum(REAL["age"] < 30), abs=50)
    assert np.mean(fake["age"] < 30) == about(1)
    assert np.mean(fake["months"] // 12 == fake["age"]) == about(1)
    assert np.mean((fake["band"] == "(0, 24]") == (fake["age"] <= 24)) == about(1)


def test_listed_values_one_column_and_a_row_count(table):
    listed = {"age": [25, 21]}
    fake = table.loc[:, ["age"]].synthesize(privacy=SHARP, categories=listed, rows=20_000)
    assert fake.shape == (20_000, 1)
    assert set(fake["age"].dropna()) == {21, 25}
    assert fake["age"].isna().mean() == about(0.95)


def test_hundreds_of_names_keep_their_relation_to_the_label(box, owner):
    names, codes = [f"town {n}" for n in range(300)], np.arange(30_000) % 300
    fields = [field("town", "string", True, categories=names), field("odd", "boolean", True)]
    frame = pd.DataFrame({"town": np.take(names, codes), "odd": codes % 2 == 1})
    table = box.load(seal_declared(owner, frame, fields), key=owner.key)
    fake = table.synthesize(privacy=SHARP, label="odd")
    assert set(fake["town"]) == set(names)
    assert np.mean(fake["town"].str[5:].astype(int) % 2 == fake["odd"]) == about(1)


@pytest.mark.parametrize(("rows", "epsilon"), [(1, 1), (30, 1), (ROWS, 1e-4)])
def test_noise_alone_gives_rows_that_seal(box, owner, rows, epsilon):
    table = box.load(seal_declared(owner, REAL[:rows], FIELDS), key=owner.key)
    with pytest.warns(UserWarning, match="mostly noise"):
        fake = table.synthesize(privacy=gb.Privacy(epsilon, 1e-6), label="gain", rows=50)
    again = box.load(seal_declared(owner, fake, FIELDS), key=owner.key)
    assert fake["age"].between(0, 120).all()
    pd.testing.assert_frame_equal(box.decrypt(again), fake, check_dtype=False)


def test_texts_and_arrays_are_mock_ones_with_a_warning(box, owner, tmp_path):
    columns = {"note": ["good film"] * 9, "image": np.ones((9, 2, 3), "f4"), "y": [True] * 9}
    tokenizer = saved(like_bert(), tmp_path)
    sealed = owner.seal(columns, text="note", tokenizer=tokenizer, max_tokens=6)
    table = box.load(sealed, key=owner.key)
    with pytest.warns(UserWarning, match="'note', 'image' are random"):
        fake = table.synthesize(privacy=SHARP)
    again = owner.seal(fake, schema=sealed, tokenizer=tokenizer)
    assert table_header(again).columns == table_header(sealed).columns
    with pytest.raises(gb.TableError, match="needs a column of numbers"):
        table.drop(columns="y").synthesize(privacy=ONE)


def test_a_streamed_table(cramped, small):
    table = cramped.load(small, epsilon=200, delta=1e-6, again=True).loc[
        :, ["label", "row", "flag"]
    ]
    ranges = {"label": (0, 3), "row": (0, streamed.ROWS)}
    fake = table.synthesize(privacy=SHARP, label="label", ranges=ranges)
    assert len(fake) == streamed.ROWS
    assert np.mean(fake["label"] == streamed.LABEL.take(fake["row"], mode="clip")) == about(1)


def test_a_person_counts_with_the_chosen_rows_and_more_noise(remote, served, owner, table):
    sealed, names = seal_declared(owner, REAL, FIELDS), ["age", "rich"]
    grant = owner.grant(sealed, served, epsilon=200, delta=1e-6, person="who", max_rows=2)
    persons = remote.load(sealed, grant=grant).loc[:, names]
    errors = [own.synthesize(privacy=ONE, dry_run=True) for own in (persons, table.loc[:, names])]
    pd.testing.assert_frame_equal(errors[0], 2 * errors[1])
    assert len(persons.synthesize(privacy=SHARP)) == pytest.approx(ROWS / 2, abs=50)


def test_one_debit_buys_measurements_that_use_it_all_as_the_dry_run_says(lent, monkeypatch):
    measure, shares, errors = PrivateCall.measure, [], {}

    def watched(call, sums, share):
        weights = np.array([lent._runtime.values([one.values[0]])[0] for one in sums])
        assert np.sum(weights**2) == pytest.approx(1)
        found = measure(call, sums, share)
        for one, noisy, weight in zip(sums, found, weights, strict=True):
            errors.setdefault(one.size, 1.96 * noisy.deviation / weight)
        shares.append(share)
        return found

    monkeypatch.setattr(PrivateCall, "measure", watched)
    table = lent.loc[:, ["job", "rich"]]
    predicted = table.synthesize(privacy=ONE, dry_run=True)
    assert list(predicted) == ["count_error", "pair_count_error"]
    assert lent.budget.epsilon == 1.5
    table.synthesize(privacy=ONE)
    assert lent.budget.epsilon == 0.5
    assert sum(shares) == pytest.approx(1)
    assert dict(predicted["count_error"]) == pytest.approx({"job": errors[5], "rich": errors[3]})
    with pytest.raises(gb.PolicyError, match="epsilon"):
        table.synthesize(privacy=ONE)


@pytest.mark.parametrize("failing", [1, 2, 4])
def test_an_error_after_the_debit_still_gives_rows(table, monkeypatch, failing):
    measure, taken = PrivateCall.measure, []

    def failing_later(call, sums, share):
        if len(taken) == failing:
            raise gb.EnclaveError("no room")
        taken.append(share)
        return measure(call, sums, share)

    monkeypatch.setattr(PrivateCall, "measure", failing_later)
    with pytest.warns(UserWarning, match="stopped before all marginals.*no room"):
        fake = table.synthesize(privacy=SHARP, label="rich")
    assert np.mean(fake["gain"] == 0) == about(0.7)
    assert not (fake["kids"].dropna() % 1).any()


@pytest.mark.parametrize("failing", [0, 1, 3])
def test_ctrl_c_stops_the_program_and_keeps_the_rows(table, monkeypatch, failing):
    measure, taken = PrivateCall.measure, []

    def interrupted(call, sums, share):
        if len(taken) == failing:
            raise KeyboardInterrupt
        taken.append(share)
        return measure(call, sums, share)

    monkeypatch.setattr(PrivateCall, "measure", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        table.synthesize(privacy=SHARP, label="rich")
    if failing:
        assert "sys.last_value.rows" in caught.value.__notes__[0]
        assert np.mean(caught.value.rows["job"] == "nurse") == about(0.5)
    else:
        assert not hasattr(caught.value, "rows")


def test_an_enclave_that_dies_after_the_debit_still_gives_rows(holder, sealed, monkeypatch):
    measure = PrivateCall.measure
    with Served() as server, server.connect() as box:

        def dying(call, sums, share):
            found = measure(call, sums, share)
            server.stop()
            return found

        grant = holder.grant(sealed, server, epsilon=200, delta=1e-6)
        table = box.load(sealed, grant=grant)
        monkeypatch.setattr(PrivateCall, "measure", dying)
        with pytest.warns(UserWarning, match="stopped before all marginals"):
            fake = table.synthesize(privacy=SHARP)
    assert np.mean(fake["job"] == "nurse") == about(0.5)


def test_a_count_below_zero_gives_a_frame_without_rows(table, fake, monkeypatch):
    measure = PrivateCall.measure

    def lowered(call, sums, share):
        return [one._replace(values=one.values - 100) for one in measure(call, sums, share)]

    monkeypatch.setattr(PrivateCall, "measure", lowered)
    empty = table[table["age"] > 99].synthesize(privacy=SHARP, label="rich")
    assert (len(empty), list(empty)) == (0, list(fake))


def widened(table, count):
    return table.assign(**{f"flag {n}": table["age"] > n for n in range(count)})


REFUSALS = {
    "no column 'rihc'; did you mean 'rich'": lambda t: t.synthesize(privacy=ONE, label="rihc"),
    "label must hold": lambda t: t.synthesize(privacy=ONE, label="who"),
    "must be a gb.Privacy": lambda t: t.synthesize(privacy=1),
    "rows must be a whole number from 1": lambda t: t.synthesize(privacy=ONE, rows=0),
    "not 2.5": lambda t: t.synthesize(privacy=ONE, rows=2.5),
    "Pass rows=": lambda t: t.synthesize(privacy=ONE, rows=10**12),
    "seed must be": lambda t: t.synthesize(privacy=ONE, seed=-1),
    "does not take lable": lambda t: t.synthesize(privacy=ONE, lable="rich"),
    "none for 'twice'": lambda t: t.assign(twice=t["age"] * 2).synthesize(privacy=ONE),
    "too wide": lambda t: t.synthesize(privacy=ONE, ranges={"gain": (0, 1.7e308)}),
    "at most 50 columns, not 51": lambda t: widened(t, 43).synthesize(privacy=ONE),
    "computed ahead": lambda t: t.loc[:, ["age"]].sort_values("age").synthesize(privacy=ONE),
}


def test_refusals_spend_nothing(lent, monkeypatch):
    for message, call in REFUSALS.items():
        with pytest.raises(gb.Error, match=message):
            call(lent)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(gb.UnsupportedError, match="pip install pandas"):
        lent.synthesize(privacy=ONE)
    assert lent.budget.epsilon == 1.5


def test_an_enclave_too_small_for_the_survey_refuses_before_it_spends(cramped, small):
    table = cramped.load(small, epsilon=1, delta=1e-6, again=True).loc[:, ["row"]]
    table = table.assign(**{f"flag {n}": table["row"] > n for n in range(20)}).drop(columns="row")
    with pytest.raises(gb.TableError, match="too little memory"):
        table.synthesize(privacy=ONE)
    assert table.budget.epsilon == 1
