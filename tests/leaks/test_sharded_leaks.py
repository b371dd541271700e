"""Sharded passes look the same to the driver, to Ray and to the actors, whatever the cells hold."""

import pickle
import types
import uuid

import keras
import numpy as np
import pandas as pd
from leaks.sight import Seen, difference
from leaks.test_groups_leaks import WORLDS
from leaks.watching import watching
from pool_scoring import sharding
from pool_stand_in import ThreadPool, grant_to

import glovebox as gb
from glovebox.wire.requests import MemoryRequest


def without_ciphertext(message):
    """Headers, grants and sealed bytes differ by their keys, so only their sizes are kept."""
    sealed = {"header", "data", "grant"} & message.keys()
    return message | {name: len(message[name]) for name in sealed}


def take_turns(pool, seat):
    """The driver and the member each see how much memory the other holds, so neither runs ahead.

    The enclave frees memory after it replies, or with no reply. One more request waits for that.
    """
    submit = pool.threads.submit

    def submit_and_wait(*job):
        pool._session.connection.call(MemoryRequest())
        ticket = submit(*job)
        ticket.status.result()
        seat._session.connection.call(MemoryRequest())
        return ticket

    pool.threads.submit = submit_and_wait


def world(owner, name, model):
    """The driver's transcript, a member's, and the size of each job and of its result."""
    path, sizes = owner.seal(pd.DataFrame(WORLDS[name]), id="who"), []

    def measure(shard, result):
        sizes.append(Seen("job", (len(pickle.dumps(shard)), len(pickle.dumps(result)))))
        return result

    with ThreadPool(2) as pool:
        pool.team.lose(1, "with one member left, chance has no say in who takes a shard")
        table = pool.load(path, grant=grant_to(pool, owner, path))
        kept, net = table[table["age"] > 10], gb.keras.SecretModel(model, pool)
        x, y = kept["pay"].astype(np.float32)[:, None], kept["age"].astype(np.float32)
        seat = types.SimpleNamespace(_session=pool.threads.seats[0].session)
        take_turns(pool, seat)
        views = without_ciphertext, without_ciphertext
        with (
            sharding(pool, after=measure),
            watching(pool, *views) as ours,
            watching(seat, *views) as its,
        ):
            pool.export(kept.groupby("job")["pay"].agg(["count", "min", "std"]), owner.path())
            pool.export({"who": kept["who"], "score": net.predict(x, 10, 0)}, owner.path())
            pool.export(net.evaluate(x, y, 10, 0, return_dict=True, decrypt=False), owner.path())
            trees = gb.trees.BoostingRegressor(
                n_estimators=2, max_depth=2, max_bins=4, random_state=0
            )
            pool.export({"score": trees.fit(x, y).predict(x)}, owner.path())
            return [*ours, *its, *sizes]


def test_tables_with_different_cells_have_one_transcript(owner, monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=0))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    first, second = (world(owner, name, model) for name in WORLDS)
    assert {"run", "fetch_data", "restore", "export_data"} <= {seen.deed for seen in first}
    assert sum(seen.deed == "job" for seen in first) == 5 * 4
    assert not difference(first, second, 0)
