"""Keras's categorical layers and TensorFlow's string ops, on secret integers and categories."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import glovebox as gb
from glovebox.core.lower import interpret, lower
from glovebox.core.secret import constant
from glovebox.ops.vocabulary import look_up
from glovebox.tensorflow import fingerprints

RANDOM = np.random.default_rng(0)
LEAST, MOST = -(2**63), 2**63 - 1
# Texts of every length, with both signs, and those on either side of each change of length.
INTEGERS = np.array(
    [LEAST, LEAST + 1, MOST]
    + [sign * (10**p + d) for p in range(19) for d in (-1, 0, 1) for sign in (1, -1)]
    + [x >> shift for shift in range(64) for x in RANDOM.integers(LEAST, MOST, 4).tolist()]
)
SMALL = RANDOM.integers(-3, 12, (12, 3))
JOBS = np.array(["nurse", "", "Clerk ", "welder", "bäcker", "nurse", "welder", "actor"], object)
TOWNS = np.array(["Ash", "Elm", "Elm", "nurse", "Ash", "Oak", "Oak", "Ash"], object)
ZIPS = np.array([90210, 7, 7, -4, 10**12, 2, 90210, 0])
COUNTS = np.array([3, 1, 4, 1, 5, 9, 2, 6])


def same(box, layer, secrets, plain):
    expected = layer(keras.tree.map_structure(tf.constant, plain))
    expected = tf.sparse.to_dense(expected) if isinstance(expected, tf.SparseTensor) else expected
    found = box.decrypt(gb.tensorflow.function(layer)(secrets))
    np.testing.assert_array_equal(found, expected.numpy(), strict=True)


def column(x):
    return x[:, None]


@pytest.fixture
def table(owner, box):
    columns = {"job": JOBS, "town": TOWNS, "zip": ZIPS.astype(str), "count": COUNTS}
    columns |= {"hidden": TOWNS, "free": COUNTS, "gaps": np.where(COUNTS == 1, np.nan, COUNTS)}
    sealed = owner.seal(columns, publish=["job", "town", "zip"], range={"count": (0, 9)})
    return box.load(sealed, key=owner.key)


def test_fingerprints_are_tensorflows_in_every_kernel(box, remote, served, owner):
    expected = tf.fingerprint(tf.as_string(INTEGERS)).numpy().view("<i8")[:, 0]
    program, inputs = lower([fingerprints.of_decimal(constant(INTEGERS))])
    np.testing.assert_array_equal(interpret(program, inputs)[0], expected)
    np.testing.assert_array_equal(
        box.decrypt(fingerprints.of_decimal(box.encrypt(INTEGERS))), expected
    )
    guarded = owner.lend({"x": INTEGERS}, remote, served)["x"]
    remote.export({"word": fingerprints.of_decimal(guarded)}, path := owner.path())
    np.testing.assert_array_equal(owner.open(path)["word"], expected)


@pytest.mark.parametrize("count", [1, 2, 7, 2**31, 10**18 + 9, MOST])
def test_a_bucket_is_the_unsigned_remainder(box, count):
    found = box.decrypt(fingerprints.bucket(box.encrypt(INTEGERS), count))
    assert found.tolist() == [word % 2**64 % count for word in INTEGERS.tolist()]


@pytest.mark.parametrize("size", [0, 1, 15, 16, 17, 256, 257, 5000])
@pytest.mark.parametrize("spread", [1, 3, 10**9])
def test_integers_are_found_among_any_keys(box, size, spread):
    keys = RANDOM.permutation(size) * spread - 40
    keys[:2] = [MOST, LEAST][: len(keys[:2])] if spread > 3 else keys[:2]
    x = np.concatenate([keys, keys + 1, INTEGERS])
    value_of = {key: place for place, key in enumerate(keys.tolist())}
    found = box.decrypt(look_up(keys, np.arange(size), box.encrypt(x), -7))
    assert found.tolist() == [value_of.get(key, -7) for key in x.tolist()]


def test_a_large_vocabulary_takes_no_memory_for_each_pair(small):
    keys = RANDOM.choice(10**12, 20_000, replace=False)
    x = np.concatenate([keys[:1000], keys[:1000] + 1])  # 40 million pairs, in 4 MB.
    same(small, layers.IntegerLookup(vocabulary=keys), small.encrypt(x), x)


VOCABULARY = [7, -2, 10**15, 3, MOST, 11]
ON_ANY_INTEGER = {
    "lookup": lambda: layers.IntegerLookup(vocabulary=VOCABULARY),
    "masked": lambda: layers.IntegerLookup(vocabulary=VOCABULARY, mask_token=0, num_oov_indices=3),
    "farmhash": lambda: layers.IntegerLookup(
        vocabulary=VOCABULARY, num_oov_indices=5, oov_method="farmhash"
    ),
    "invert": lambda: layers.IntegerLookup(vocabulary=VOCABULARY, mask_token=0, invert=True),
    "hashing": lambda: layers.Hashing(1009),
    "masked hashing": lambda: layers.Hashing(50, mask_value=-1, dtype="int32"),
}


@pytest.mark.parametrize("make", ON_ANY_INTEGER.values(), ids=ON_ANY_INTEGER)
def test_layers_on_negative_and_huge_integers(box, make):
    x = np.concatenate([INTEGERS, VOCABULARY, np.arange(9)])
    same(box, make(), box.encrypt(x), x)


@pytest.mark.parametrize("mode", ["one_hot", "multi_hot", "count"])
@pytest.mark.parametrize("shape", [(36,), (36, 1), (12, 3), (3, 12), (3, 4, 3)])
def test_output_modes(box, mode, shape):
    x = SMALL.reshape(shape)
    for layer, values in [
        (layers.IntegerLookup(vocabulary=[7, 3, 1], mask_token=0, output_mode=mode), x),
        (layers.Hashing(6, output_mode=mode), x.astype(np.int32)),
        (layers.CategoryEncoding(15, mode), x + 3),
    ]:
        same(box, layer, box.encrypt(values), values)


def test_weights_padding_and_sparse_outputs(box):
    for layer in [
        layers.IntegerLookup(vocabulary=[7, 3], idf_weights=[0.5, 2.0], output_mode="tf_idf"),
        layers.IntegerLookup(9, vocabulary=[7, 3], output_mode="count", pad_to_max_tokens=True),
        layers.IntegerLookup(vocabulary=[7, 3], output_mode="multi_hot", sparse=True),
        layers.Hashing(6, output_mode="count", sparse=True),
    ]:
        same(box, layer, box.encrypt(SMALL), SMALL)
    counting = layers.CategoryEncoding(15, "count")
    for x in SMALL + 3, SMALL.T + 3:
        weighted = lambda x: counting(x, count_weights=tf.cast(x, tf.float32) / 4)  # noqa: E731
        same(box, weighted, box.encrypt(x), x)


@pytest.mark.parametrize("mode", ["int", "one_hot"])
def test_crosses_of_integers(box, mode):
    parts = [INTEGERS, INTEGERS[::-1].copy(), INTEGERS.astype(np.int32)]
    for x in parts[:2], list(map(column, parts)):
        same(box, layers.HashedCrossing(97, mode), list(map(box.encrypt, x)), x)


ON_NAMES = {
    "lookup": lambda: layers.StringLookup(vocabulary=["welder", "bäcker", "judge"]),
    "buckets": lambda: layers.StringLookup(vocabulary=["nurse"], mask_token="", num_oov_indices=4),
    "salted": lambda: layers.StringLookup(vocabulary=["nurse"], num_oov_indices=4, salt=5),
    "one_hot": lambda: layers.StringLookup(vocabulary=["nurse", ""], output_mode="one_hot"),
    "count": lambda: layers.StringLookup(vocabulary=["nurse"], mask_token="", output_mode="count"),
    "hashing": lambda: layers.Hashing(11),
    "salted hashing": lambda: layers.Hashing(11, mask_value="", salt=[1, 2], output_mode="one_hot"),
}


@pytest.mark.parametrize("make", ON_NAMES.values(), ids=ON_NAMES)
def test_layers_on_category_names(box, table, make):
    same(box, make(), column(table["job"]), column(JOBS))
    same(box, make(), table[["job", "town"]], np.stack([JOBS, TOWNS], 1))


def test_crosses_of_names_and_numbers(box, table):
    names = ["job", "count", "town", "zip"]
    same(box, layers.HashedCrossing(1000), [table[n] for n in names], [JOBS, COUNTS, TOWNS, ZIPS])


DIGITS = layers.StringLookup(vocabulary=["1", "04", "9", "x"])
STRING_OPS = {
    "equal": lambda a, b, n: tf.stack([a == "nurse", a != b, a == "judge", n == "4", n == a]),
    "case": lambda a, b, n: tf.strings.length(tf.strings.strip(tf.strings.upper(a))),
    "join": lambda a, b, n: tf.strings.to_hash_bucket_fast(tf.strings.join([a, b], "_") + "!", 99),
    "regex": lambda a, b, n: tf.strings.regex_full_match(
        tf.strings.regex_replace(tf.strings.substr(b, 0, 2), "A", "E"), "E."
    ),
    "where": lambda a, b, n: tf.strings.length(tf.where(a == "", "none", tf.concat([a], 0))),
    "moves": lambda a, b, n: tf.strings.length(tf.transpose(tf.stack([a, b]))[::2, -1]),
    "digits": lambda a, b, n: DIGITS(n),
}


@pytest.mark.parametrize("op", STRING_OPS.values(), ids=STRING_OPS)
def test_string_ops(box, table, op):
    cast = gb.tensorflow.function(lambda *x: op(*[tf.cast(part, tf.string) for part in x]))
    expected = op(tf.constant(JOBS), tf.constant(TOWNS), tf.as_string(COUNTS))
    found = box.decrypt(cast(table["job"], table["town"], table["count"]))
    np.testing.assert_array_equal(found, expected)


def test_categories_of_numbers_are_read_as_those_numbers(box, table):
    for layer in [
        layers.IntegerLookup(vocabulary=[2, 90210, 10**12], mask_token=0, num_oov_indices=3),
        layers.Hashing(1000, mask_value=7),
        layers.Hashing(1000, salt=3),
    ]:
        same(box, layer, table["zip"], ZIPS)
    same(box, layers.IntegerLookup(vocabulary=[1, 2]), table["zip"] + 0, box.decrypt(table["zip"]))
    parse = gb.tensorflow.function(lambda x: tf.strings.to_number(tf.cast(x, tf.string), tf.int64))
    np.testing.assert_array_equal(box.decrypt(parse(table["zip"])), ZIPS)


def test_a_layer_in_a_closure_never_takes_codes_for_numbers(box, table):
    lookup = layers.IntegerLookup(vocabulary=[2, 90210])
    same(box, lambda x: lookup(x), table["zip"], ZIPS)
    for masked in layers.IntegerLookup(vocabulary=[2], mask_token=0), layers.Hashing(9, 0):
        with pytest.raises(gb.UnsupportedError, match="codes for its mask token"):
            gb.tensorflow.function(lambda x, layer=masked: layer(x))(table["zip"])


def test_a_missing_number_is_out_of_vocabulary(box, table):
    lookup = layers.IntegerLookup(vocabulary=[0, 3, 4])
    expected = [2, 0, 3, 0, 0, 0, 0, 0]
    for x in table["gaps"], table[["free", "gaps"]].astype("int32")[:, 1:]:
        assert box.decrypt(gb.tensorflow.function(lookup)(x)).ravel().tolist() == expected


def test_a_salted_hash_needs_a_range(box, table):
    same(box, layers.Hashing(1000, salt=[7, 8]), table["count"], COUNTS)
    with pytest.raises(gb.UnsupportedError, match=r"Hashing.*salted.*'free'.*--range"):
        gb.tensorflow.function(layers.Hashing(1000, salt=7))(table["free"])


def test_a_value_without_an_index_reads_no_embedding(box, table):
    lookup = layers.IntegerLookup(vocabulary=[3, 4], num_oov_indices=0)
    model = keras.Sequential([lookup, layers.Embedding(2, 1, embeddings_initializer="ones")])
    found = box.decrypt(gb.tensorflow.function(model)(table["count"]))
    np.testing.assert_array_equal(found[:, 0], np.isin(COUNTS, [3, 4]))


def test_a_lookup_can_be_inverted_on_the_way(box):
    names = layers.StringLookup(vocabulary=["a", "b", "c"], mask_token="", invert=True)
    again = layers.StringLookup(vocabulary=["c", "", "[UNK]x", "a"])
    same(box, lambda x: again(names(x)), box.encrypt(SMALL), SMALL)
    with pytest.raises(gb.UnsupportedError, match=r"gives strings.*invert=True"):
        gb.tensorflow.function(names)(box.encrypt(SMALL))


def test_a_new_vocabulary_takes_effect(box):
    lookup = layers.IntegerLookup(vocabulary=[3])
    function = gb.tensorflow.function(lookup)
    function(box.encrypt(SMALL))
    lookup.set_vocabulary([5, 3, 1])
    np.testing.assert_array_equal(box.decrypt(function(box.encrypt(SMALL))), lookup(SMALL))


@pytest.mark.parametrize(
    ("make", "columns", "message"),
    [
        (ON_NAMES["lookup"], "hidden", "StringLookup.*'hidden' are secret.*--publish or --schema"),
        (ON_ANY_INTEGER["lookup"], "hidden", "IntegerLookup.*'hidden' are secret.*--publish"),
        (ON_ANY_INTEGER["hashing"], "hidden", "Hashing.*'hidden' are secret.*--publish"),
        (ON_ANY_INTEGER["lookup"], "town", "'town' has the category 'Ash'.*StringLookup"),
        (ON_ANY_INTEGER["lookup"], ["zip", "count"], "joins .*'zip'.*input of its own"),
        (ON_NAMES["lookup"], "gaps", "'gaps' holds float64.*--categorical"),
        (layers.StringLookup, "job", r"no vocabulary.*net\.adapt"),
    ],
)
def test_refusals_name_the_remedy(table, make, columns, message):
    with pytest.raises(gb.UnsupportedError, match=message):
        gb.tensorflow.function(make())(table[columns])
