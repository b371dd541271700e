"""`predict` and `evaluate` on a pool give what one enclave gives, whichever members are lost."""

import keras
import numpy as np
import pytest
from pool_scoring import LARGE, MEMORY, SWEEP, are_read_by_members, customers, exported, sharding
from pool_stand_in import ThreadPool

import glovebox as gb
from glovebox.core.graph import ancestors
from glovebox.core.secret import node_of
from glovebox.host import runtime_of
from glovebox.rows.parcel_spool import ParcelSpool
from glovebox.training.epochs import Predictions

ops, metrics = keras.ops, keras.metrics
# Enough that a filter's kept rows are spooled.
FEATURES = 12


class Centred(keras.layers.Layer):
    """Mixes the rows of a batch."""

    def call(self, x):
        return x - ops.mean(x, axis=0)


class Worst(metrics.Metric):
    """Its state does not add up."""

    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y, score, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y - score))))

    def result(self):
        return self.worst


class Latest(keras.Sequential):
    """Its logs are those of the last batch."""

    def test_step(self, data):
        return {"gap": ops.mean(self(data[0]) - data[1])}


def scorer(*given, kind=keras.Sequential, **options):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input((FEATURES,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", "binary_crossentropy", metrics=list(given), **options)
    return model


@pytest.fixture(scope="module")
def mixing():
    """Has several outputs, of which one is too large to keep for all rows."""
    keras.utils.set_random_seed(0)
    x = keras.Input((FEATURES,))
    hidden = Centred()(keras.layers.Dense(16, "tanh")(x))
    model = keras.Model(x, {"hidden": hidden, "score": keras.layers.Dense(1)(hidden)})
    model.compile("sgd", {"score": "mae"})
    return model


@pytest.fixture(scope="module")
def nets(box, cramped_threads, mixing):
    return [gb.keras.SecretModel(mixing, own) for own in (box, cramped_threads)]


def load(box, owner, rows):
    return box.load(owner.sealed[rows], key=owner.key)


PARTS = {
    "whole": lambda table: table,
    "split": lambda table: table.split(0.5, seed=0)[0],
    "filtered": lambda table: table[table["job"] != "cook"],
}


def scored(box, net, owner, table, size):
    """The owner's file, and the loss."""
    scores = net.predict(table["x"][:, :FEATURES], size, verbose=0)
    loss = net.evaluate(
        table["x"][:, :FEATURES], {"score": table["rich"][:, None]}, size, 0, return_dict=True
    )
    return {**exported(box, owner, {**scores, "who": table["who"]}), **loss}


def assert_alike(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        if name == "who":
            np.testing.assert_array_equal(found[name], value)
        else:
            np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("rows", "part", "size"),
    [(50, "whole", 1), (LARGE, "split", 352), (LARGE, "filtered", 352)]
    + [(50, "split", 7), (50, "filtered", 7), (LARGE, "whole", 352)] * SWEEP,
)
def test_a_model_that_mixes_rows_gets_the_same_batches(
    box, cramped_threads, customers_owner, nets, rows, part, size
):
    owner, pool = customers_owner, cramped_threads
    expected = scored(box, nets[0], owner, PARTS[part](load(box, owner, rows)), size)
    with sharding(pool) as begun:
        found = scored(pool, nets[1], owner, PARTS[part](load(pool, owner, rows)), size)
    assert_alike(found, expected)
    assert sum(shard.number == 0 for _, shard in begun) >= 2
    assert part != "whole" or are_read_by_members(begun)


def test_large_predictions_are_sealed_in_blocks_and_read_in_any_order(
    box, cramped_threads, customers_owner, nets
):
    pool, owner = cramped_threads, customers_owner
    expected = box.decrypt(
        nets[0].predict(load(box, owner, LARGE)["x"][:, :FEATURES], 352, 0)["hidden"]
    )
    with sharding(pool):
        hidden = nets[1].predict(load(pool, owner, LARGE)["x"][:, :FEATURES], 352, 0)["hidden"]
    spool = node_of(hidden).inputs[0].op.source
    assert isinstance(spool, ParcelSpool)
    for rows in (slice(5, None, 997), slice(5000, 100, -1), [LARGE - 1, 0, 0, 4000]):
        np.testing.assert_allclose(pool.decrypt(hidden[rows]), expected[rows], atol=1e-6)
    first, second, *_ = spool._blocks
    spool._blocks[0] = second._replace(start=first.start)
    with pytest.raises(gb.IntegrityError, match="temporary file has changed"):
        spool.fetch([0], range(1))


def test_the_driver_does_not_keep_a_large_output_for_the_sake_of_a_small_one(
    cramped_threads, customers_owner, nets, monkeypatch
):
    journal, peaks = runtime_of(cramped_threads).session.connection.journal, []
    table, add = load(cramped_threads, customers_owner, LARGE), Predictions.add

    def measured(*args):
        add(*args)
        lineages = ancestors(journal.lineages.values(), lambda own: own.inputs.values())
        peaks.append(sum(len(own.get("data", "")) for x in lineages for own in x.messages))

    monkeypatch.setattr(Predictions, "add", measured)
    with sharding(cramped_threads):
        hidden = nets[1].predict(table["x"][:, :FEATURES], 352, 0)["hidden"]
    assert len(peaks) > 6
    assert peaks[-1] - peaks[0] < hidden.size * 4 // 3


def evaluated(box, owner, model, **options):
    table = load(box, owner, 50)
    net, weights = gb.keras.SecretModel(model, box), np.linspace(0, 2, 50, dtype=np.float32)
    y = table["rich"][:, None]
    return net.evaluate(table["x"][:, :FEATURES], y, 5, 0, weights, return_dict=True, **options)


def test_metrics_that_add_up_are_sharded(box, threads, customers_owner):
    kinds = [metrics.BinaryAccuracy, metrics.AUC, metrics.Precision, metrics.R2Score]
    kinds += [
        lambda: metrics.BinaryIoU(dtype="float32"),
        metrics.RootMeanSquaredError,
        lambda: metrics.F1Score(threshold=0.5),
    ]
    model = scorer(weighted_metrics=[kind() for kind in kinds])
    with sharding(threads) as begun:
        found = evaluated(threads, customers_owner, model, steps=9)
    assert are_read_by_members(begun)
    assert_alike(found, evaluated(box, customers_owner, model, steps=9))


def test_logs_of_the_last_batch_are_those_of_the_last_shard(box, threads, customers_owner):
    model = scorer(kind=Latest)
    with sharding(threads) as begun:
        found = evaluated(threads, customers_owner, model)
    assert are_read_by_members(begun)
    assert_alike(found, evaluated(box, customers_owner, model))


def test_other_state_and_batch_callbacks_keep_a_pass_on_one_member(
    threads, customers_owner, caplog
):
    model, columns, ends = scorer(Worst()), customers(50), []
    watcher = keras.callbacks.LambdaCallback(
        on_predict_batch_end=lambda step, logs: ends.append(step)
    )
    with sharding(threads) as begun:
        found = evaluated(threads, customers_owner, model)
        gb.keras.SecretModel(model, threads).predict(
            columns["x"][:, :FEATURES], 10, 0, callbacks=[watcher]
        )
    assert not begun
    assert ends == [0, 1, 2, 3, 4]
    errors = abs(np.asarray(model(columns["x"][:, :FEATURES]))[:, 0] - columns["rich"])
    assert found["worst"] == pytest.approx(errors.max(), rel=1e-5)
    assert "an evaluation whose batches depend on earlier ones is not sharded" in caplog.text
    assert "a prediction with a callback for each batch is not sharded" in caplog.text


def test_losing_members_changes_no_bit(customers_owner, mixing):
    owner = customers_owner
    with ThreadPool(6, memory=MEMORY) as pool:
        table, net = load(pool, owner, LARGE), gb.keras.SecretModel(mixing, pool)
        split, kept = PARTS["split"](table), PARTS["filtered"](table)
        target = {"score": kept["rich"][:, None]}
        calls = [
            lambda: net.predict(table["x"][:, :FEATURES], 352, 0)["hidden"],
            # For these two, the lead deals out rows from spools that are lost with it.
            lambda: net.predict(split["x"][:, :FEATURES], 352, 0)["hidden"],
            lambda: net.evaluate(
                kept["x"][:, :FEATURES], target, 352, 0, return_dict=True, decrypt=False
            )["loss"],
            lambda: kept.groupby("job")["pay"].std()["pay"],
        ]

        def lead(_):
            return pool.team.alive()[0]

        def killing(number, choose):
            """Kills one member when that shard begins. `choose` is given the shard's member."""

            def before(rank, shard):
                if shard.number == number and not killed:
                    killed.append(choose(rank))
                    pool.kill(killed[0])

            killed = []
            return sharding(pool, before)

        with sharding(pool):
            expected = exported(pool, owner, {str(n): call() for n, call in enumerate(calls)})
        found = {}
        for number, call in enumerate(calls):
            with killing(2, (lambda rank: rank) if number == 3 else lead):
                found[str(number)] = call()
        with killing(4, lead):
            found = exported(pool, owner, {**found, "who": table["who"]})
        assert [member.alive for member in pool.members].count(True) == 1
    np.testing.assert_array_equal(found.pop("who"), customers(LARGE)["who"])
    np.testing.assert_equal(found, expected)
