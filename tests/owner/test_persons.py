"""`grant --person`: which rows are chosen, what the owner is told, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import glovebox as gb
from glovebox.cli.main import main
from glovebox.owner import ids
from glovebox.owner.paths import sealed_file
from glovebox.owner.persons import choose_rows
from glovebox.sealed.files import read_owner_key

BUDGET = {"epsilon": 1, "delta": 1e-6}
BY_PERSON = {**BUDGET, "person": "who", "max_rows": 2}
VISITS = {"who": ["ann"] * 5 + ["bo", "", "cy", "cy"], "ward": [1, 1, 2, 2, 2, 3, 3, 3, 3]}


def choice_of(owner, sealed, max_rows):
    with sealed_file(sealed) as (header, stream):
        key = read_owner_key(owner.key).table_key(header.tables[0])
        return choose_rows(header, stream, key, "who", max_rows)


@pytest.mark.parametrize("kind", ["id", "category", "integer", "integer with gaps"])
def test_each_person_keeps_up_to_the_limit_under_a_number_of_their_own(owner, kind):
    random = np.random.default_rng(0)
    who = pd.Series(random.zipf(1.3, 40_000) % 3000 - 1)
    if kind != "integer":
        who = who.where(random.random(len(who)) > 0.1)
    if kind in ("id", "category"):
        who = who.map("p{:.0f}".format, na_action="ignore")
    options = {"id": "who"} if kind == "id" else {}
    choice = choice_of(owner, owner.seal(pd.DataFrame({"who": who, "x": 1.5}), **options), 3)

    sizes, chosen = who.value_counts(), choice.numbers >= 0
    assert who[chosen].notna().all()
    assert who[chosen].value_counts().to_dict() == sizes.clip(upper=3).to_dict()
    pairs = set(zip(who[chosen], choice.numbers[chosen], strict=True))
    assert len(pairs) == len(set(choice.numbers[chosen])) == len(sizes) == choice.persons
    assert (choice.most_rows, choice.rows_without_person) == (sizes.max(), who.isna().sum())
    assert choice.rows_over_limit == (sizes - 3).clip(lower=0).sum()


def test_a_persons_rows_are_equally_likely_to_be_chosen(owner):
    sealed = owner.seal({"who": np.arange(4000).repeat(4)})
    first, second = (choice_of(owner, sealed, 1).numbers >= 0 for _ in range(2))
    # By Hoeffding's bound, each of the four is off by 200 with a chance below 5e-9.
    assert first.reshape(-1, 4).sum(0) == pytest.approx([1000] * 4, abs=200)
    assert (first != second).any()


@pytest.mark.parametrize("hash_id", [lambda x: bytes(8) + x * 8, lambda x: x * 8 + bytes(8)])
def test_ids_are_compared_by_their_whole_hash(owner, monkeypatch, hash_id):
    monkeypatch.setattr(ids, "hash_id", hash_id)
    assert choice_of(owner, owner.seal({"who": list("abab")}, id="who"), 1).persons == 2


def test_a_row_with_an_unseen_category_is_left_out(owner):
    origin = owner.seal({"who": ["ann", "bo", "ann"]})
    choice = choice_of(owner, owner.seal({"who": ["cy", "bo", "di", "ann"]}, like=origin), 5)
    assert (choice.numbers >= 0).tolist() == [False, True, False, True]


def test_the_grant_shows_nothing_of_the_persons(owner, served):
    sealed = [owner.seal({"who": who}) for who in (np.zeros(500, int), np.arange(500))]
    one, many = (owner.grant(path, served, **BY_PERSON).read_bytes() for path in sealed)
    assert len(one) == len(many)
    assert min(len(set(one[-2000:])), len(set(many[-2000:]))) > 200


@pytest.fixture
def grant(owner, served):
    """Grants one table of visits, and gives the summary."""
    sealed = owner.seal(VISITS, id="who")
    where = {"enclave": served.address, "trust_key": served.fingerprint}

    def grant(sealed=sealed, **policy):
        return gb.owner.grant(sealed, owner.key, owner.path(), **where, **policy)

    return grant


def test_the_summary_is_in_terms_of_a_person(grant):
    summary = grant(**BY_PERSON)
    assert "statistics, synthetic rows and models" in summary
    assert "epsilon 1 and delta 1e-06 for each 'who' over all" in summary
    assert "one person's rows hold, is right at most 89 times" in summary
    assert "row count stays public" in summary
    assert "3 persons, and the most that one has is 5 rows" in summary
    assert "leaves out 4 of the 9 rows: 3 over that limit and 1 with no known 'who'" in summary
    assert not any(x in summary for x in ("not one person", "most rows", "categories, whose"))


def test_the_summary_warns_of_a_doubtful_choice(owner, grant):
    summary = grant(owner.seal({"who": ["f", "m"] * 10}), **BY_PERSON)
    assert "WARNING: most rows are left out" in summary
    assert "tells how many persons there are" in summary
    summary = grant(owner.seal({"who": [1, 2, 3]}), **BY_PERSON)
    assert "No row is left out" in summary
    assert "a lower one would make them more accurate" in summary


def test_budgets_for_one_column_add_up_whatever_their_limits(grant):
    grant(**BY_PERSON)
    with pytest.raises(
        gb.PolicyError, match=r"total to epsilon 2 and delta 2e-06 for each 'who'\.$"
    ):
        grant(**BY_PERSON)
    summary = grant(**BY_PERSON | {"max_rows": 4}, again=True)
    assert "that makes epsilon 2 and delta 2e-06 for each 'who'." in summary
    assert "right at most 99 times" in summary


@pytest.mark.parametrize("other", [BUDGET, BY_PERSON | {"person": "ward"}])
@pytest.mark.parametrize("order", [1, -1])
def test_budgets_for_different_units_are_never_added(grant, other, order):
    first, second = [BY_PERSON, other][::order]
    grant(**first)
    with pytest.raises(gb.PolicyError, match=r"protects another unit .* the same --person"):
        grant(**second)
    summary = grant(**second, again=True)
    assert "do not add up to one bound" in summary
    assert f"1e-06 for each {'row' if other is BUDGET else repr('ward')}" in summary
    assert "epsilon 2" not in summary
    assert "right at most" not in summary


def test_revealed_bytes_void_a_persons_guarantee_too(grant):
    with pytest.raises(gb.PolicyError, match="--void-guarantee"):
        grant(**BY_PERSON, reveal_bytes=8)
    assert "no privacy guarantee" in grant(**BY_PERSON, reveal_bytes=8, void_guarantee=True)


@pytest.mark.parametrize(
    ("policy", "error", "text"),
    [
        ({**BUDGET, "person": "who"}, gb.ShapeError, "go together"),
        ({**BUDGET, "max_rows": 2}, gb.ShapeError, "go together"),
        ({"person": "who", "max_rows": 2}, gb.ShapeError, r"needs --epsilon and --delta\."),
        ({"person": "who", "max_rows": 2, "reveal_bytes": 8}, gb.ShapeError, "in place of --rev"),
        ({"person": "who", "max_rows": 2, "open": True}, gb.ShapeError, "protects nobody"),
        (BY_PERSON | {"max_rows": 0}, gb.ShapeError, "from 1 to"),
        (BY_PERSON | {"max_rows": 2**31}, gb.ShapeError, "from 1 to"),
        (BY_PERSON | {"max_rows": 2.0}, TypeError, "whole number"),
        (BY_PERSON | {"person": ["who"]}, TypeError, "one column"),
        (BY_PERSON | {"person": ""}, gb.ShapeError, "is empty"),
        (BY_PERSON | {"person": "Who"}, gb.TableError, "columns are 'who', 'ward'"),
    ],
)
def test_flags_that_make_no_sense_cost_no_budget(owner, grant, policy, error, text):
    with pytest.raises(error, match=text):
        grant(**policy)
    assert not Path(f"{owner.key}.ledger").exists()


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        (np.array([1.0, 2.5]), "holds fractions.* --id who"),
        (np.array([2.0**53, np.nan]), "too large for float64"),
        (np.array([2.0**24, 1], "f4"), "too large for float32"),
        (np.array([np.nan, np.nan]), "names no person"),
        (np.array([True, False]), "true and false"),
        (np.ones((2, 3), int), "holds arrays"),
        (np.array(["2020-01-01", "2020-01-02"], "M8[D]"), "holds date"),
    ],
)
def test_a_column_that_cannot_tell_persons_apart_is_refused(owner, grant, cells, text):
    with pytest.raises(gb.TableError, match=text):
        grant(owner.seal({"who": cells, "x": [1, 2]}), **BY_PERSON)


def test_the_command_gives_a_grant_that_shows_its_unit(owner, served, remote, capsys):
    sealed, path = owner.seal(VISITS, id="who"), owner.path()
    flags = f"--key {owner.key} --enclave {served.address} --trust-key {served.fingerprint}"
    flags += f" --epsilon 1 --delta 1e-6 --person who --max-rows 2 -o {path}"
    assert not main(["grant", str(sealed), *flags.split()])
    assert "leaves out 4 of the 9 rows" in capsys.readouterr().out
    assert not main(["inspect", str(path), "--json"])
    assert json.loads(capsys.readouterr().out) == {"kind": "grant"}
    budget = remote.load(sealed, grant=path).budget
    assert (budget.epsilon, budget.person, budget.max_rows) == (1, "who", 2)
    budget = owner.lend(VISITS, remote, served, **BUDGET).budget
    assert (budget.person, budget.max_rows) == (None, 1)
