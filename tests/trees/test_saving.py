"""Checkpoints and scorers of trees."""

import gc

import numpy as np
import pandas as pd
import pytest
from support import ROOT, Owner
from tree_tables import FEATURES, LABELS, estimator, fitted, opened, scores, workers

import glovebox as gb
from glovebox.cli.main import main
from glovebox.trees import checkpoints

FRAME = workers()
FIXTURES = ROOT / "tests" / "sealed" / "fixtures"
each_label = pytest.mark.parametrize("label", LABELS)


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return Owner(tmp_path_factory.mktemp("trees"))


@pytest.fixture(scope="module")
def sealed(owner):
    return owner.seal(FRAME)


@pytest.fixture(scope="module")
def table(box, owner, sealed):
    return box.load(sealed, key=owner.key)


@pytest.fixture(scope="module")
def models(table):
    return {label: fitted(table, label, random_state=np.int64(3)) for label in LABELS}


def saved(model, owner):
    model.save(path := owner.path())
    return path


@each_label
def test_a_checkpoint_opens_in_another_enclave_as_secret_as_its_grant_says(
    box, remote, served, owner, sealed, table, models, label
):
    model, other = models[label], owner.seal(workers(seed=1, jobs=["nurse", "actor", "baker"]))
    path, again = saved(model, owner), type(model)(gamma=5)
    with pytest.raises(gb.Error):
        again.restore(path, remote)
    tables = [remote.load(file, grant=owner.grant(file, served)) for file in (sealed, other)]
    assert again.restore(path, remote) is again
    assert again.get_params() == model.get_params()
    assert list(again.feature_names_in_) == FEATURES
    for here, there in zip([table, box.load(other, key=owner.key)], tables, strict=True):
        expected = opened(box, owner, y=model.predict(here), p=scores(model, here))
        found = opened(remote, owner, y=again.predict(there), p=scores(again, there))
        np.testing.assert_array_equal(found["y"], expected["y"])
        np.testing.assert_array_equal(found["p"], expected["p"])
    with pytest.raises(gb.PolicyError):
        remote.decrypt(again.predict(FRAME))
    assert type(model)().restore(saved(again, owner), box).n_features_in_ == 4


def test_joined_names_origins_losses_and_chosen_classes_are_saved(box, owner, table):
    second = workers(seed=1, jobs=["nurse", "actor"])
    second.loc[:20, "leaves"] = None
    other = owner.lend(second, box)
    both = gb.concat([table, other]).assign(age=lambda t: t["age"] + 1.7e9)
    listed = estimator("grade", n_classes=np.array([5, 2]))
    for model, rows, y in [
        (estimator("leaves", n_classes=2), other, other["leaves"]),
        (estimator("grade"), both, both["grade"]),
        (listed, both, gb.where(both["night"], 5, 2)),
    ]:
        model.fit(rows.loc[:, FEATURES], y, eval_set=(rows, y))
        again = estimator("grade").restore(saved(model, owner), box)
        np.testing.assert_array_equal(again.classes_, model.classes_)
        found = [[m.predict(both), scores(m, both), m.validation_loss_] for m in (again, model)]
        np.testing.assert_equal(*box.decrypt(found))


def test_a_restore_needs_no_table_to_be_held(box, remote, served, owner, sealed, table, models):
    path = saved(models["grade"], owner)
    remote.load(sealed, grant=owner.grant(sealed, served))
    gc.collect()
    again = estimator("grade").restore(path, remote)
    found = opened(remote, owner, y=again.predict(FRAME), classes=again.classes_)
    expected = opened(box, owner, y=models["grade"].predict(table))
    np.testing.assert_array_equal(found["y"], expected["y"])
    assert list(found["classes"]) == ["low", "mid", "top"]


def test_damaged_and_foreign_files_are_refused_and_change_nothing(
    box, owner, sealed, table, models, monkeypatch
):
    model = estimator("pay").restore(good := saved(models["pay"], owner), box)
    data, files = good.read_bytes(), {}
    for damaged in (data[:-1], data[:-20] + bytes([data[-20] ^ 1]) + data[-19:], b"", b"{}"):
        files[path := owner.path()] = gb.IntegrityError, "cannot restore"
        path.write_bytes(damaged)
    held = box.load(FIXTURES / "v1" / "table.sealed", key=FIXTURES / "v1" / "owner.key")
    files[sealed] = gb.IntegrityError, "a sealed table, not a checkpoint"
    files[FIXTURES / "torch1" / "checkpoint.sealed"] = gb.IntegrityError, "holds no trees"
    files[saved(models["grade"], owner)] = gb.ShapeError, "is of a BoostingClassifier"
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "_VERSION", b"trees 2")
        files[saved(model, owner)] = gb.UnsupportedError, "Upgrade"
    for path, (error, message) in files.items():
        with pytest.raises(error, match=message):
            model.restore(path, box)
    del held
    with pytest.raises(gb.ShapeError, match="a path and then an Enclave"):
        model.restore(box, good)
    np.testing.assert_equal(*box.decrypt([model.predict(table), models["pay"].predict(table)]))


def test_trees_of_no_table_cannot_be_sealed(box, owner):
    model = estimator("pay").fit(box.encrypt(np.eye(3)), np.arange(3.0))
    with pytest.raises(gb.UnsupportedError, match="fitted on no sealed table"):
        model.save(path := owner.path())
    assert not path.exists()


def test_a_checkpoint_of_version_1_still_restores(box):
    """Never write this fixture again."""
    table = box.load(FIXTURES / "v2" / "table.sealed", key=FIXTURES / "v2" / "owner.key")
    model = gb.trees.BoostingClassifier().restore(FIXTURES / "trees1" / "checkpoint.sealed", box)
    assert (model.n_estimators, list(model.feature_names_in_)) == (2, ["town", "age"])
    assert list(model.classes_) == ["small", "large"]
    found = box.decrypt(model.predict_proba(table))[:, 1]
    np.testing.assert_allclose(found, [0.81846, 0.42990, 0.81846], atol=1e-5)


def with_surprises():
    """Unseen names, and gaps in columns that had none."""
    frame = workers(60, seed=2, jobs=["nurse", "actor", "baker", "Cook"])[FEATURES]
    return frame.assign(age=frame["age"].mask(frame.index % 5 == 0))


@each_label
def test_a_scorer_gives_the_enclaves_scores(box, owner, table, models, label):
    frame, model = with_surprises(), models[label]
    model.export_scorer(table[table["age"] > 40], path := owner.path())
    found = gb.owner.score(path, frame, key=owner.key)["score"]
    np.testing.assert_allclose(found, box.decrypt(scores(model, owner.lend(frame, box))), 1e-5)


def test_the_command_runs_a_scorer_of_derived_columns_of_another_table(
    remote, served, owner, tmp_path
):
    def derived(table):
        return table.assign(hours=table["hours"] * 2).loc[:, FEATURES]

    frames = FRAME, workers(seed=1, jobs=["nurse", "actor", "baker", "Cook"]), with_surprises()
    first, second, new = (owner.lend(frame, remote, served) for frame in frames)
    model = estimator("pay").fit(derived(first), first["pay"])
    model.export_scorer(derived(second), path := owner.path())
    frames[2].to_csv(rows := tmp_path / "new.csv", index=False)
    output = tmp_path / "scores.csv"
    assert main(["score", str(path), str(rows), "--key", str(owner.key), "-o", str(output)]) == 0
    expected = opened(remote, owner, y=model.predict(derived(new)))["y"]
    np.testing.assert_allclose(pd.read_csv(output)["score"], expected, 1e-5)
