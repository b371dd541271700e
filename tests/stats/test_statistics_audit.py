"""No kind of private call tells more of a planted row or person than its epsilon allows.

GLOVEBOX_AUDIT_RUNS=100 repeats each call that often, so that a lone row shows through the noise.
"""

import functools
import itertools
import math
import os
from typing import NamedTuple

import numpy as np
import pytest
from auditing import Recording, epsilon_of, least_mu
from privately import without
from support import Owner, Served

import glovebox as gb
from glovebox.training.measurements import KeyedSum, PrivateCall

RUNS = int(os.environ.get("GLOVEBOX_AUDIT_RUNS", "2"))
EPSILON, DELTA = 8.0, 1e-7
PRIVACY = gb.Privacy(EPSILON, DELTA)
OTHERS, CROWD, MAX_ROWS = 50, 500, 3
# With so many degrees of freedom, the bound on the deviation is at most 20% too high, but once in
# 10^8. With the error in the shift, the audit then finds 75% of a crowd's mu: 70% of its epsilon.
FREEDOM = 2000
JOBS = [f"job {number}" for number in range(100)]
SCHEMA = {
    "fields": [
        {"name": "who", "type": "integer", "constraints": {"required": True}},
        {"name": "pay", "type": "number", "constraints": {"minimum": 0, "maximum": 1000}},
        {"name": "job", "type": "string", "categories": JOBS},
    ]
}


def wild(value, key=0):
    """A host's own program. The planted rows give this value at this key, and a 1 elsewhere."""

    def call(table):
        is_planted = table["who"] >= OTHERS
        values, keys = gb.where(is_planted, np.float64(value), 1), gb.where(is_planted, key, 1)
        with PrivateCall(table._runtime, PRIVACY) as private:
            private.measure([KeyedSum(values, keys, 250), KeyedSum(values * 0 + 1)])

    return call


def boosted(estimator, columns, label):
    def call(table):
        estimator(n_estimators=2).fit(table.loc[:, columns], label(table), privacy=PRIVACY)

    return call


CALLS = {
    "describe": lambda table: table.drop(columns=["who"]).describe(privacy=PRIVACY),
    "value_counts": lambda table: table.value_counts("job", privacy=PRIVACY),
    "histogram": lambda table: table.histogram("pay", bins=100, privacy=PRIVACY),
    "quantile": lambda table: table.quantile("pay", 0.5, privacy=PRIVACY),
    "groupby": lambda table: table.groupby("job").agg(pay=("pay", "mean"), privacy=PRIVACY),
    "synthesize": lambda table: table.drop(columns=["who"]).synthesize(privacy=PRIVACY),
    "classifier": boosted(gb.trees.BoostingClassifier, ["pay", "job"], lambda t: t["who"] < OTHERS),
    "regressor": boosted(gb.trees.BoostingRegressor, ["job"], lambda t: t["pay"]),
}
# The enclave clips the first three. A row that is not finite, or too large to square, adds nothing.
WILD_CALLS = {
    "a huge value": wild(1e150),
    "a negative key": wild(1e150, -(2**40)),
    "a key past the end": wild(1e150, 2**32 + 1),
    "the largest value": wild(1.7e308),
    "NaN": wild(np.nan),
    "infinity": wild(-np.inf),
}


class Unit(NamedTuple):
    """What a grant protects, and the rows of one that is planted alone or in the crowd."""

    policy: dict
    rows_alone: int
    rows_in_crowd: int


UNITS = {"row": Unit({}, 1, 1), "person": Unit({"person": "who", "max_rows": MAX_ROWS}, 1000, 4)}


def cells(planted, rows_each):
    """The same other rows, and after them those of the planted, whose pay is far out of range."""
    random, rows = np.random.default_rng(0), planted * rows_each
    return {
        "who": np.r_[np.arange(OTHERS), OTHERS + np.arange(rows) // rows_each],
        "pay": np.r_[random.uniform(0, 500, OTHERS), np.full(rows, 1e9)],
        "job": np.array([*random.choice(JOBS[1:], OTHERS), *JOBS[:1] * rows]),
    }


class Auditor:
    """A host with tables for each unit: with nobody planted, with one, and with a crowd."""

    def __init__(self, owner, server, box):
        self._owner, self._server, self._box = owner, server, box
        self._tables, self.record = functools.cache(self._tables), functools.cache(self.record)

    def _tables(self, name):
        unit, tables = UNITS[name], []
        for planted in (0, 1), (1, unit.rows_alone), (CROWD, unit.rows_in_crowd):
            sealed = self._owner.seal(cells(*planted), schema=SCHEMA)
            grant = self._owner.grant(sealed, self._server, epsilon=1e6, delta=0.1, **unit.policy)
            tables.append(self._box.load(sealed, grant=grant))
        return tables

    def record(self, name, unit):
        return Recording(self._box, self._tables(unit)[-1], (CALLS | WILD_CALLS)[name])

    def epsilons(self, recording, unit, freedom=FREEDOM):
        """Lower bounds, from the one who is planted alone and from the crowd."""
        nobody, _, crowd = tables = self._tables(unit)
        replay = functools.partial(recording.replay, self._box)
        direction, before = replay(crowd) - replay(nobody), nobody.budget.epsilon
        runs = max(RUNS, 1 + math.ceil(freedom / 2 / len(direction)))
        absent, *present = (np.array([replay(table) for _ in range(runs)]) for table in tables)
        assert before - nobody.budget.epsilon == runs * EPSILON
        alone, together = (least_mu(absent, found, direction) for found in present)
        return epsilon_of(alone, DELTA), epsilon_of(together / CROWD, DELTA)


@pytest.fixture(scope="module")
def auditor(served, tmp_path_factory):
    with served.connect() as box:
        yield Auditor(Owner(tmp_path_factory.mktemp("audited")), served, box)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("name", CALLS)
def test_the_audit_finds_most_of_epsilon_and_no_more(auditor, name, unit):
    alone, in_crowd = auditor.epsilons(auditor.record(name, unit), unit)
    print(f"{name}, by {unit}: epsilon is at least {alone:.2f} alone, {in_crowd:.2f} in a crowd")
    assert alone <= EPSILON
    assert 0.6 * EPSILON < in_crowd <= EPSILON


@pytest.mark.parametrize("name", WILD_CALLS)
def test_a_program_of_the_hosts_own_gets_no_more(auditor, name):
    assert max(auditor.epsilons(auditor.record(name, "row"), "row")) <= EPSILON


@pytest.mark.parametrize(
    ("part", "units"), [("clipping", UNITS), ("noise", UNITS), ("persons", ["person"])]
)
def test_one_planted_row_or_person_flags_a_build_without(auditor, owner, part, units):
    with Served(command=without(part)) as server, server.connect() as box:
        of_build = Auditor(owner, server, box)
        for name, unit in itertools.product(CALLS, units):
            alone, _ = of_build.epsilons(auditor.record(name, unit), unit, freedom=100)
            assert alone > EPSILON, (name, unit)


def test_a_crowd_flags_a_build_without_half_its_noise(auditor, owner):
    with Served(command=without("half its noise")) as server, server.connect() as box:
        recording = auditor.record("describe", "person")
        assert Auditor(owner, server, box).epsilons(recording, "person")[1] > EPSILON
