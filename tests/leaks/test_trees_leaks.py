"""Fitting trees and predicting look the same to the host, whatever the rows and labels hold."""

import contextlib
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from leaks import canary_cases, canary_run
from leaks.planted import around
from leaks.sight import Seen, difference
from leaks.test_canary import BEST, GUARDS_ALL
from leaks.test_category_names import shapes
from leaks.watching import watching
from support import Owner, Served, record_requests
from timing_requests import as_decoded

import glovebox as gb
from glovebox.core.program import decode
from glovebox.core.secret import node_of
from glovebox.trees import boosting, store

ROWS, ROUNDS = 120, 3
SETTINGS = {"n_estimators": ROUNDS, "max_depth": 2, "max_bins": 8, "random_state": 0}
FEATURES = ["size", "age", "job", "town"]


def ordinary():
    """The last rows are the evaluation set. There are more towns than bins."""
    random = np.random.default_rng(0)
    size = random.normal(size=ROWS)
    return pd.DataFrame(
        {
            "size": size,
            "age": random.integers(18, 90, ROWS),
            "job": np.resize(["aa", "bb", "cc", "dd", "ee"], ROWS),
            "town": [f"t{row % 11:02}" for row in range(ROWS)],
            "kind": np.digitize(size, [-0.4, 0.4]).astype(float),
            "pay": 3 * size,
            "weight": random.uniform(1, 2, ROWS),
            "keep": np.arange(ROWS) % 7 > 0,
            "held": np.arange(ROWS) >= 80,
        }
    )


def constant(frame):
    """A header shows the number of names, so the first rows keep theirs. The filter drops those."""
    later = frame.index >= 11
    names = {name: frame[name].mask(later, frame[name][0]) for name in ("job", "town")}
    return frame.assign(size=1.0, age=40, keep=later, **names)


def with_misleading_evaluation(frame):
    held, kind, pay = frame["held"], frame["kind"], frame["pay"]
    return frame.assign(kind=kind.mask(held, np.where(kind == 0, 2, 0)), pay=pay.mask(held, -pay))


WILD = np.resize([np.nan, np.inf, -np.inf, 1e308, 5e-324, -1, 7], ROWS)
WORLDS = {
    "ordinary": lambda frame: frame,
    "an early best round": with_misleading_evaluation,
    "constant columns": constant,
    "one class": lambda frame: frame.assign(kind=1.0, pay=5.0),
    "all labels missing": lambda frame: frame.assign(kind=np.nan, pay=np.nan),
    "a filter that keeps nothing": lambda frame: frame.assign(keep=False),
    "wild cells, labels and weights": lambda frame: frame.assign(
        size=WILD, age=2**62, kind=WILD, pay=WILD, weight=WILD[::-1]
    ),
}


class Fitted(NamedTuple):
    transcript: list
    requests: list
    # What the owner opens.
    rows: dict
    summary: dict


def classify(train, held):
    model = gb.trees.BoostingClassifier(**SETTINGS, n_classes=3, colsample_bytree=0.8)
    x, evaluation = ({name: part[name] for name in FEATURES} for part in (train, held))
    model.fit(x, train["kind"], train["weight"], eval_set=(evaluation, held["kind"]))
    rows = {"label": model.predict(held), "score": model.predict_proba(held)}
    return model, rows, model.score(held, held["kind"])


def regress(train, held):
    model = gb.trees.BoostingRegressor(**SETTINGS, subsample=0.8)
    x, evaluation = ({name: part[name] for name in FEATURES} for part in (train, held))
    model.fit(x, train["pay"], eval_set=(evaluation, held["pay"]))
    return model, {"score": model.predict(held)}, model.score(held, held["pay"])


def world(owner, server, name, fit, errors=(), **policy):
    paths = [owner.path() for _ in range(3)]
    with server.connect() as box, pytest.MonkeyPatch.context() as patch:
        table = owner.lend(WORLDS[name](ordinary()), box, server, **policy)
        train, held = (table[table["keep"] & own] for own in (~table["held"], table["held"]))
        requests = record_requests(box, patch)
        with watching(box, shapes, shapes) as transcript, contextlib.suppress(*errors):
            model, rows, score = fit(train, held)
            box.export(rows, paths[0])
            importances = model.feature_importances_
            box.export({"best": model.best_iteration_, "score": score, "of": importances}, paths[1])
        if not errors:  # Saving sends the table's random id, so only the size is compared.
            model.save(paths[2])
            transcript.append(Seen("checkpoint", paths[2].stat().st_size))
    opened = [owner.open(path) if path.exists() else None for path in paths[:2]]
    return Fitted(transcript, requests, *opened)


@contextlib.contextmanager
def spooled(runtime, needs, *_):
    yield store.Room(needs.rows, 0, 0)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, served):
    """In every world: a classifier whose rounds are one loop, and a regressor on spooled rows."""
    owner = Owner(tmp_path_factory.mktemp("trees"))
    found = {classify: {name: world(owner, served, name, classify) for name in WORLDS}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "reserved_room", spooled)
        found[regress] = {name: world(owner, served, name, regress) for name in WORLDS}
    return found


@pytest.mark.parametrize("fit", [classify, regress])
def test_all_worlds_have_one_transcript(fitted, fit):
    first = fitted[fit]["ordinary"].transcript
    assert ("spool_data" in {seen.deed for seen in first}) == (fit is regress)
    for name, other in fitted[fit].items():
        assert not difference(first, other.transcript, 0), name


@pytest.mark.parametrize("fit", [classify, regress])
def test_the_worlds_differ_as_their_names_say(fitted, fit):
    worlds = fitted[fit]
    assert worlds["ordinary"].summary["best"] == ROUNDS - 1
    assert worlds["an early best round"].summary["best"] == 0
    assert worlds["ordinary"].summary["of"][0] > 0.5
    for name in "constant columns", "one class", "all labels missing":
        assert not worlds[name].summary["of"].any()
        assert np.isfinite(worlds[name].rows["score"]).all()
    assert len(worlds["a filter that keeps nothing"].rows["score"]) == 0


def test_a_kernel_that_fails_on_an_empty_node_tells_the_worlds_apart(owner):
    fault = around(
        "primitives.trees:TreeHistogram.kernel", "real(*args, **options)", "assert args[3].any()"
    )
    command = "-c", f"{fault}\nfrom glovebox.cli.main import main\nmain(['serve'])"
    with Served(command=command) as server:
        first, second = (
            world(owner, server, name, regress, [gb.EnclaveError])
            for name in ("ordinary", "all labels missing")
        )
    assert first.rows is not None
    assert difference(first.transcript, second.transcript, 0)


def test_a_host_that_peeks_at_the_best_round_tells_the_worlds_apart(owner, served, monkeypatch):
    def peek(losses, real=boosting.best_round):
        return node_of(losses).runtime.values([real(losses)])[0]

    monkeypatch.setattr(boosting, "best_round", peek)
    first, second = (
        world(owner, served, name, regress, reveal_bytes=8).transcript
        for name in ("ordinary", "an early best round")
    )
    assert "to run" in difference(first, second, 0)


def test_a_fits_programs_show_nothing_that_a_table_left_behind(owner, fitted):
    requests = [request for worlds in fitted.values() for request in worlds["ordinary"].requests]
    programs = dict.fromkeys(decode(as_decoded(r["define"])) for r in requests if r.get("define"))
    cases = [canary_cases.Case(f"program {at}", own, []) for at, own in enumerate(programs)]
    names = {op.name for program in programs for op, _ in program.instructions}
    assert {"tree_histogram", "tree_leaves"} <= names
    assert list(canary_run.differences(canary_run.CORES[BEST] + GUARDS_ALL, cases, owner)) == []
