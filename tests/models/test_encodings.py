"""A model warns of rows that are encoded otherwise than those that it was trained on."""

import keras
import numpy as np
import pytest
from described import declared, ids, numbers, write
from support import people

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OLD, NEW, COLUMNS = people(), people(seed=1), ["age", "job"]
JOBS = ["nurse", "clerk", "welder"]
BUILDS = {
    "features": lambda t, names: t.features(names),
    "plain columns": lambda t, names: t[names].astype("float32"),
    "stacked": lambda t, names: gb.stack([gb.log1p(t[n]) for n in names], 1).astype("float32"),
}


def new_model(box):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return gb.keras.SecretModel(model, box)


@pytest.fixture
def tables(owner, box):
    """The table to train on, one sealed like it, and one sealed apart."""
    first = owner.seal(OLD)
    paths = first, owner.seal(NEW, like=first), owner.seal(NEW)
    return [box.load(path, key=owner.key) for path in paths]


def test_scoring_a_table_sealed_apart_warns(tables, box, owner):
    own, alike, apart = (table.features(COLUMNS) for table in tables)
    y, net, restored = tables[0]["rich"], new_model(box), new_model(box)
    net.predict(apart, verbose=0)
    net.fit(own, y, verbose=0, validation_data=(alike, y))
    net.save(saved := owner.path())
    restored.restore(saved)
    plain = net.to_keras()
    uses = [
        lambda x: net.predict(x, verbose=0),
        lambda x: net.predict(box.compute(x * 1)[:5], verbose=0),
        lambda x: net.evaluate(x, y, verbose=0),
        lambda x: restored.predict(x, verbose=0),
        lambda x: gb.keras.SecretModel(plain, box).predict(x, verbose=0),
        gb.tensorflow.function(plain),
        lambda x: net.fit(own, y, verbose=0, validation_data=(x, y)),
    ]
    for use in uses:
        use(own)
        use(alike)
        with pytest.warns(UserWarning, match="trained on.*'job'.*'age'.*--like") as caught:
            use(apart)
        assert [w.filename for w in caught if w.category is UserWarning] == [__file__]


def test_declared_ranges_and_categories_need_no_like(owner, box):
    def table(rows, high):
        age, job = numbers(rows["age"], range=(0, high)), declared(JOBS, rows["job"])
        return box.load(write(owner, age=age, job=job), key=owner.key)

    old, new, other = table(OLD, 100), table(NEW, 100), table(NEW, 120)
    net, restored = new_model(box), new_model(box)
    net.fit(old.features(COLUMNS, "schema"), OLD["rich"], verbose=0)
    net.save(saved := owner.path())
    restored.restore(saved)
    scores = [
        model.predict(new.features(COLUMNS, "schema"), verbose=0) for model in (net, restored)
    ]
    np.testing.assert_array_equal(*box.decrypt(scores))
    for x in other.features(COLUMNS, "schema"), old.features(COLUMNS):
        with pytest.warns(UserWarning, match="'age'.*same arguments"):
            net.predict(x, verbose=0)


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_the_same_columns_in_another_order_warn(owner, box, build):
    names = ["a", "b", "c", "d"]
    table = owner.lend(dict(zip(names, np.arange(32.0).reshape(4, 8), strict=True)), box)
    train, test = table.split(0.5, seed=0)
    net = new_model(box)
    net.fit(build(train, names), train["a"], verbose=0)
    plain = net.to_keras()
    uses = [
        lambda x: net.predict(x, verbose=0),
        lambda x: net.predict(box.compute(x * 2)[:3], verbose=0),
        lambda x: gb.keras.SecretModel(plain, box).predict(x, verbose=0),
        gb.tensorflow.function(plain),
    ]
    for use in uses:
        use(build(test, names))
        use(build(test, names[::-1])[:, ::-1])
        use(build(test, names[::-1])[:, [3, 2, 1, 0]])
        with pytest.warns(UserWarning, match="another order.*'c' stands where 'b'") as caught:
            use(build(test, ["a", "c", "b", "d"]))
        assert [w.filename for w in caught if w.category is UserWarning] == [__file__]


def test_a_category_out_of_order_warns(tables, box):
    net = new_model(box)
    net.fit(tables[0].features(COLUMNS), OLD["rich"], verbose=0)
    with pytest.warns(UserWarning, match="'job' stands where 'age'"):
        net.evaluate(tables[1].features(COLUMNS[::-1]), NEW["rich"], verbose=0)


def test_a_model_takes_no_ids(owner, box):
    table = box.load(write(owner, id=ids(["a", "b"], 16)), key=owner.key)
    with pytest.raises(gb.ShapeError, match="cannot take ids"):
        new_model(box).predict(table["id"])
