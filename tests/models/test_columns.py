"""A Table or a dict of columns as a model's input gives what Keras gives for the DataFrame's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace
from streamed import COLUMNS as STREAMED
from twins import assert_close, compiled

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

JOBS = ["nurse", "clerk", "welder"]
FIT = {"batch_size": 16, "shuffle": False, "verbose": 0}


def staff(rows=40, seed=0, jobs=(*JOBS, "")):
    random = np.random.default_rng(seed)
    return {
        "job": random.permutation(np.resize(np.array(jobs, object), rows)),
        "floor": random.permutation(np.resize([30, 4, 100], rows)),
        "level": random.permutation(np.resize([1, 2, 3, 4], rows)),
        "age": random.normal(1, 2, rows),
        "pay": random.normal(size=rows),
        "badge": np.array([f"B{n}" for n in range(rows)], object),
        "town": np.resize(np.array(["Ash", "Elm"], object), rows),
    }


STAFF = staff()


def seal(owner, columns, **options):
    """The floor is a category of numbers. The names of the towns stay secret."""
    columns = {**columns, "floor": columns["floor"].astype(str)}
    options = options or {"publish": ["job", "floor"], "range": {"level": (1, 4)}}
    return owner.seal(columns, id=["badge"], **options)


@pytest.fixture
def table(owner, box):
    return box.load(seal(owner, STAFF), key=owner.key)


def named(structure=dict):
    job = keras.Input((1,), dtype="string", name="job")
    floor, age = keras.Input((1,), dtype="int64", name="floor"), keras.Input((1,), name="age")
    index = layers.StringLookup(vocabulary=JOBS)(job)
    level = layers.IntegerLookup(vocabulary=[100, 4], output_mode="one_hot")(floor)
    cross = layers.HashedCrossing(5, "one_hot")((job, floor))
    parts = [layers.Flatten()(layers.Embedding(4, 2)(index)), level, cross, age]
    inputs = {"job": job, "floor": floor, "age": age}
    inputs = inputs if structure is dict else [job, floor, age]
    return keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(parts)))


def single():
    inputs = keras.Input((), dtype="string", name="job")
    lookup = layers.StringLookup(vocabulary=JOBS, output_mode="one_hot")
    return keras.Sequential([inputs, lookup, layers.Dense(1)])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.lookup = layers.StringLookup(vocabulary=JOBS, output_mode="one_hot")
        self.floors = layers.IntegerLookup(vocabulary=[4, 30], output_mode="one_hot")
        self.hashing = layers.Hashing(4, mask_value="", output_mode="one_hot")
        self.cross, self.dense = layers.HashedCrossing(7, "one_hot"), layers.Dense(1)

    def call(self, x):
        parts = [self.lookup(x["job"]), self.floors(x["floor"]), self.hashing(x["job"])]
        parts += [self.cross([x["job"], x["floor"]]), x["age"][:, None]]
        return self.dense(tf.concat([tf.cast(part, tf.float32) for part in parts], 1))


def pick(columns, names=("job", "floor", "age")):
    return {name: columns[name] for name in names}


MODELS = {
    "dict": (named, pick),
    "list": (lambda: named(list), pick),
    "single": (single, lambda columns: columns["job"]),
    "subclassed": (Subclassed, pick),
}


@pytest.mark.parametrize(("build", "plain_x"), MODELS.values(), ids=MODELS)
def test_a_table_trains_as_its_data_frame_does(box, table, build, plain_x):
    plain, x, y = compiled(build), plain_x(STAFF), STAFF["pay"]
    expected = plain.fit(x, y, validation_data=(x, y), **FIT).history
    net = gb.keras.SecretModel(compiled(build), box)
    held_out = (pick(table, ["age", "town", "floor", "job"]), table["pay"])
    assert_close(net.fit(table, table["pay"], validation_data=held_out, **FIT).history, expected)
    assert_close(net.to_keras().get_weights(), plain.get_weights())
    scores = plain.predict(x, verbose=0)
    for data in table, x:
        assert_close(box.decrypt(net.predict(data, batch_size=40, verbose=0)), scores)


def test_tables_whose_codes_differ_are_read_by_name(owner, box, table):
    net = gb.keras.SecretModel(compiled(named), box)
    net.fit(table, table["pay"], validation_split=0.2, **FIT)
    net.save(saved := owner.path())
    restored = gb.keras.SecretModel(compiled(named), box)
    restored.restore(saved)
    net.predict(table, batch_size=40, verbose=0)
    other = staff(seed=1, jobs=["actor", "welder", "nurse", "vet"])
    other["floor"][:2] = [0, 1]
    apart = box.load(seal(owner, other), key=owner.key)
    expected = net.to_keras().predict(pick(other), verbose=0)
    for model in net, restored:
        assert_close(box.decrypt(model.predict(apart, batch_size=40, verbose=0)), expected)


@pytest.mark.parametrize("build", [named, Subclassed])
def test_a_scorer_takes_raw_columns(owner, box, table, build):
    net = gb.keras.SecretModel(model := compiled(build), box)
    net.export_scorer(table, path := owner.path())
    new = {**staff(seed=2, jobs=["welder", "actor", ""]), "floor": STAFF["floor"].astype(str)}
    found = gb.owner.score(path, pick(new, ["badge", "age", "floor", "job"]), owner.key)["score"]
    new.update(job=np.where(new["job"] == "actor", "(unseen)", new["job"]), floor=STAFF["floor"])
    assert_close(found, model.predict(pick(new), 40, verbose=0)[:, 0], 1e-5)


def test_an_unseen_name_is_out_of_vocabulary(owner, box):
    other = staff(seed=1, jobs=["actor", "nurse"])
    path = seal(owner, other, like=seal(owner, STAFF), publish=["job"])
    model = compiled(single)
    found = gb.keras.SecretModel(model, box).predict(box.load(path, key=owner.key), verbose=0)
    assert_close(box.decrypt(found), model.predict(other["job"], verbose=0))


def test_several_category_columns_can_be_one_input(box, table):
    lookup = layers.StringLookup(vocabulary=["4", "nurse", "clerk"], output_mode="multi_hot")
    model = keras.Sequential([keras.Input((2,), dtype="string"), lookup])
    found = gb.keras.SecretModel(model, box).predict(table[["job", "floor"]], verbose=0)
    texts = np.stack([STAFF["job"], STAFF["floor"].astype(str)], 1)
    np.testing.assert_array_equal(box.decrypt(found), lookup(tf.constant(texts)))


def test_codes_still_go_straight_to_an_embedding(box, table):
    town = keras.Input((1,), dtype="int32", name="town")
    extra = keras.Input((1,), name="extra", optional=True)
    first = layers.Lambda(lambda x: x[0])
    model = keras.Model(
        {"town": town, "extra": extra}, layers.Embedding(2, 3)(first([town, extra]))
    )
    found = gb.keras.SecretModel(model, box).predict(table, verbose=0)
    assert_close(box.decrypt(found)[:, 0], model.get_weights()[0][np.arange(40) % 2])


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (
            lambda t: pick(t, ["job", "floor"]),
            gb.ShapeError,
            "no column for the model's input 'age'",
        ),
        (lambda t: {**pick(t, ["job", "age"]), "flor": t["age"]}, gb.ShapeError, "mean 'flor'"),
        (lambda t: {**pick(t), "job": t["badge"]}, gb.ShapeError, "'job' holds ids.*--categorical"),
        (lambda t: {**pick(t), "job": t["town"]}, gb.UnsupportedError, "'town' are secret.*--publ"),
        (lambda t: {**pick(t), "job": t["age"]}, gb.UnsupportedError, "'age' holds float64"),
        (lambda t: {**pick(t), "floor": t["town"]}, gb.UnsupportedError, "IntegerLookup.*--schema"),
        (lambda t: {**pick(t), "floor": t["job"]}, gb.UnsupportedError, "'job' has the category"),
        (lambda t: {**pick(t), "job": np.resize(["a", None], 40)}, gb.ShapeError, "Fill its gaps"),
    ],
)
def test_wrong_columns_are_refused(box, table, x, error, message):
    with pytest.raises(error, match=message):
        gb.keras.SecretModel(named(), box).predict(x(table), verbose=0)


def test_computing_with_the_codes_of_numbers_warns(box, table):
    def predict(layer):
        model = keras.Sequential([keras.Input((1,), name="floor"), layer])
        return gb.keras.SecretModel(model, box).predict(table, batch_size=40, verbose=0)

    predict(layers.Embedding(3, 1))
    found = box.decrypt(predict(layers.IntegerLookup(vocabulary=[30])))
    np.testing.assert_array_equal(found[:, 0], STAFF["floor"] == 30)
    with pytest.warns(UserWarning, match="'floor' gets their codes.*--numeric"):
        predict(layers.Dense(1))


def test_a_column_that_a_subclassed_model_lacks_is_named(box, table):
    x, message = pick(table, ["job", "age"]), "no column for the key 'floor'; the columns are job"
    with pytest.warns(UserWarning, match="unbuilt"), pytest.raises(gb.ShapeError, match=message):
        gb.keras.SecretModel(compiled(Subclassed), box).fit(x, table["pay"], **FIT)
    net = gb.keras.SecretModel(Subclassed(), box)
    net.predict(table, batch_size=40, verbose=0)
    with pytest.raises(gb.ShapeError, match=message):
        net.predict(x, verbose=0)


def test_a_table_needs_named_inputs(owner, box, table):
    for start in [keras.Input((2,))], []:
        net = gb.keras.SecretModel(keras.Sequential([*start, layers.Dense(1)]), box)
        with pytest.raises(gb.UnsupportedError, match=r"Name each keras\.Input.*table\.features"):
            net.predict(table)
    with pytest.raises(gb.TableError, match="input 'job', 'floor'; the columns are age"):
        gb.keras.SecretModel(named(), box).predict(owner.lend(pick(STAFF, ["age"]), box))


def test_an_embedding_too_small_for_its_vocabulary_is_refused(box, table):
    lookup = layers.StringLookup(vocabulary=JOBS)
    model = keras.Sequential([lookup, layers.Embedding(3, 2, name="jobs")])
    with pytest.raises(gb.ShapeError, match=r"4 categories .* only 3 rows.*vocabulary_size"):
        gb.keras.SecretModel(model, box).predict(table["job"])


def test_vocabularies_come_from_public_names_and_ranges(box, table):
    net = gb.keras.SecretModel(keras.Sequential([]), box)
    for layer, x, tokens in [
        (layers.StringLookup(), table["job"], ["[UNK]", "", "clerk", "nurse", "welder"]),
        (layers.StringLookup(5, mask_token=""), table["job"], ["", "[UNK]", *sorted(JOBS)]),
        (layers.StringLookup(), table["level"], ["[UNK]", "1", "2", "3", "4"]),
        (layers.IntegerLookup(), table["floor"][:, None], [-1, 100, 30, 4]),
        (layers.IntegerLookup(mask_token=1), table.split(0.5)[0]["level"], [1, -1, 2, 3, 4]),
        (layers.IntegerLookup(), table["age"] > 0, [-1, 0, 1]),
        (layers.IntegerLookup(), np.array([5, 7, 7]), [-1, 7, 5]),
    ]:
        net.adapt(layer, x)
        assert layer.get_vocabulary() == tokens


def test_adapting_again_takes_effect(box, table):
    model = keras.Sequential([keras.Input((), dtype="int64"), lookup := layers.IntegerLookup()])
    net = gb.keras.SecretModel(model, box)
    with pytest.raises(gb.UnsupportedError, match=r"IntegerLookup.*no vocabulary.*net\.adapt"):
        net.predict(table["level"], verbose=0)
    for name in "floor", "level":
        net.adapt(lookup, table[name])
        found = box.decrypt(net.predict(table["level"], verbose=0))
        np.testing.assert_array_equal(found, lookup(STAFF["level"]))


@pytest.mark.parametrize(
    ("layer", "name", "message"),
    [
        (layers.StringLookup, "town", "'town' are secret.*--publish or --schema"),
        (layers.IntegerLookup, "age", "'age' has neither.*--range.*Hashing"),
        (layers.IntegerLookup, "job", "'job' has the category 'clerk'"),
        (layers.StringLookup, "badge", "cannot take ids"),
        (lambda: layers.StringLookup(4), "job", "max_tokens=4, and the column needs 5"),
        (lambda: layers.StringLookup(output_mode="tf_idf"), "job", "idf_weights"),
        (lambda: layers.StringLookup(vocabulary=JOBS), "job", "was given its vocabulary"),
        (layers.TextVectorization, "job", "no free text.*StringLookup"),
        (lambda: FeatureSpace({"floor": "float_normalized"}), None, "holds categories.*--numeric"),
        (lambda: FeatureSpace({"jobs": "string_hashed"}), None, "did you mean 'job'"),
    ],
)
def test_adapt_refuses_what_is_not_public(box, table, layer, name, message):
    net = gb.keras.SecretModel(keras.Sequential([]), box)
    with pytest.raises(gb.Error, match=message):
        net.adapt(layer(), table[name] if name else table)


FEATURES = {
    "job": "job",
    "trade": "job",
    "floor": "floor",
    "level": "level",
    "room": "floor",
    "age": "age",
    "raw": "age",
    "scaled": "level",
    "band": "age",
}


def feature_space(mode):
    kinds = {
        "job": "string_categorical",
        "trade": "string_hashed",
        "floor": "integer_categorical",
        "level": FeatureSpace.integer_categorical(
            output_mode="one_hot" if mode == "concat" else "int"
        ),
        "room": "integer_hashed",
        "age": "float_normalized",
        "raw": "float",
        "scaled": FeatureSpace.float_rescaled(0.5, 1.0),
        "band": FeatureSpace.float_discretized(2),
    }
    crosses = [("job", "level"), FeatureSpace.cross(("band", "room"), 9)]
    return FeatureSpace(kinds, mode, crosses, crossing_dim=5, hashing_dim=6)


class Joined(keras.Model):
    def __init__(self, space):
        super().__init__()
        self.space, self.dense = space, layers.Dense(1)

    def call(self, x):
        parts = keras.tree.flatten(self.space(x))
        return self.dense(tf.concat([tf.cast(part, tf.float32) for part in parts], 1))


def on_encoded(space):
    return keras.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))


SPACES = {
    "functional": ("concat", on_encoded),
    "sequential": ("concat", lambda space: keras.Sequential([space, layers.Dense(1)])),
    "subclassed": ("dict", Joined),
}


@pytest.mark.parametrize(("mode", "around"), SPACES.values(), ids=SPACES)
def test_a_feature_space_inside_a_model(box, table, mode, around):
    x, columns = ({key: t[name] for key, name in FEATURES.items()} for t in (table, STAFF))
    x["unused"], ours, theirs = table["town"], feature_space(mode), feature_space(mode)
    gb.keras.SecretModel(keras.Sequential([ours]), box).adapt(ours, x)
    theirs.adapt({**columns, "job": list(STAFF["job"]), "trade": list(STAFF["job"])}, verbose=0)
    for name in "job", "floor", "level":  # Keras puts the same tokens in order of frequency.
        tokens = ours.preprocessors[name].get_vocabulary()
        assert sorted(tokens) == sorted(theirs.preprocessors[name].get_vocabulary())
        theirs.preprocessors[name].set_vocabulary(tokens)
    net = gb.keras.SecretModel(compiled(lambda: around(ours)), box)
    net.predict(x, batch_size=40, verbose=0)
    found = net.fit(x, table["pay"], **FIT).history
    plain = compiled(lambda: around(theirs))
    assert_close(found, plain.fit(columns, STAFF["pay"], **FIT).history)
    scores = plain.predict(columns, verbose=0)
    assert_close(box.decrypt(net.predict(x, batch_size=40, verbose=0)), scores)
    assert_close(net.to_keras().predict(columns, verbose=0), scores)


def test_a_private_run_reads_names(owner, remote, served):
    columns = staff(400)
    columns["pay"] = np.where(columns["job"] == "nurse", 1.0, -1.0)
    sealed = seal(owner, columns)
    table = remote.load(sealed, grant=owner.grant(sealed, served, epsilon=50, delta=1e-5))
    net = gb.keras.SecretModel(compiled(named, lambda: keras.optimizers.Adam(0.05)), remote)
    privacy = gb.Privacy(50, 1e-5, clip_norm=3)
    net.fit(table, table["pay"], batch_size=50, epochs=8, verbose=0, privacy=privacy)
    assert net.to_keras().evaluate(pick(columns), columns["pay"], 400, verbose=0) < 0.1


def test_a_streamed_table_under_the_default_grant(cramped, small):
    sealed = cramped.owner.seal(STREAMED, publish=["town"])
    town = keras.Input((1,), dtype="string", name="town")
    row = keras.Input((1,), dtype="int64", name="row")
    model = keras.Model([town, row], layers.HashedCrossing(999)([town, layers.Hashing(77)(row)]))
    found = gb.keras.SecretModel(model, small).predict(cramped.load(small, sealed), 500, verbose=0)
    expected = model([tf.constant(STREAMED[name][:, None]) for name in ("town", "row")])
    np.testing.assert_array_equal(cramped.exported(small, bucket=found)["bucket"], expected)


def test_text_vectorization_is_refused_by_name(box, table):
    words = layers.TextVectorization(vocabulary=JOBS, output_sequence_length=2, name="words")
    model = keras.Sequential([keras.Input((1,), dtype="string", name="job"), words])
    with pytest.raises(gb.UnsupportedError, match=r"'words' \(TextVectorization\)"):
        gb.keras.SecretModel(model, box).predict(table)
