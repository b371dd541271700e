"""Ray is untrusted: nothing that it carries, stores, spills or logs may hold a cell."""

import mmap
import pickle
from pathlib import Path

import keras
import numpy as np
import pool_jobs as jobs
import psutil
from pool_stand_in import grant_to
from support import eventually

import glovebox as gb
from glovebox.client.team import Ticket, replace_in
from glovebox.host import runtime_of
from glovebox.ray.placement import RayPlacement
from glovebox.rows.sharding.costs import always_shard
from glovebox.training.parallel.costs import always_split

ROWS, NUMBER, NAME = 40_000, np.float32(1.2345678), "a marked name"
# A lone number could turn up among sealed bytes by chance, so each row has four in a row.
MARKS = [np.full(4, NUMBER).tobytes(), np.full(2, NUMBER, "f8").tobytes(), NAME.encode()]
MARKS.append(str(NUMBER).encode())


def marks_in(paths, marks):
    found = set()
    for path in paths:
        try:
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                found.update(mark for mark in marks if data.find(mark) >= 0)
        except (FileNotFoundError, ValueError):  # It has just been removed, or is empty.
            pass
    return found


def object_store():
    """The memory of this test's own cluster, freed objects and all. Its files have no names."""
    (raylet,) = (own for own in psutil.Process().children() if own.name() == "raylet")
    descriptors = Path(f"/proc/{raylet.pid}/fd").iterdir()
    return [path for path in descriptors if path.is_file() and "/plasma" in str(path.readlink())]


def files_in(cluster, spilled):
    files = (path for path in cluster.glob("session_2*/**/*") if path.is_file())
    return [path for path in files if ("ray_spilled_objects" in str(path)) == spilled]


def load_score_and_train(pool, owner):
    """Under an open grant, with which nothing but the pool's own design keeps cells from Ray."""
    columns = {"x": np.full((ROWS, 4), NUMBER), "name": [NAME, "other"] * (ROWS // 2)}
    sealed = owner.seal(columns)
    table = pool.load(sealed, grant=grant_to(pool, owner, sealed, open=True), shared=False)
    # Its first scores are the cells themselves.
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(4, "linear", False, "identity")]
    )
    model.compile("sgd", "mse")
    net = gb.keras.SecretModel(model, pool)
    scores = net.predict(table["x"], batch_size=4000, verbose=0)
    pool.export({"score": scores, "name": table["name"]}, path := owner.path())
    np.testing.assert_array_equal(owner.open(path)["score"], columns["x"])
    np.testing.assert_array_equal(pool.decrypt(scores), columns["x"])
    counts = pool.decrypt(table.groupby("name").agg(rows=("name", "count")))
    assert counts["rows"][NAME] == ROWS // 2
    net.fit(table["x"], table["x"] * 2, batch_size=20_000, verbose=0)
    return sealed.read_bytes()[-5000:-4968]


def test_ray_holds_no_marked_cell_after_loading_scoring_and_training(
    cluster, pool, owner, monkeypatch
):
    import ray

    # Holding the tickets keeps their results in the store, to be spilled.
    sent, tickets, packages, submit = [], [], set(), RayPlacement.submit

    def watched(placement, rank, serial, job, args):
        plain = replace_in(args, Ticket, lambda ticket: tickets.append(ticket))
        packages.add(".".join(job.__module__.split(".")[:2]))
        sent.append(pickle.dumps(plain))
        tickets.append(submit(placement, rank, serial, job, args))
        return tickets[-1]

    monkeypatch.setattr(RayPlacement, "submit", watched)
    with always_shard(), always_split():
        sealed_block = load_score_and_train(pool, owner)
    assert {"glovebox.rows", "glovebox.training"} <= packages
    results = ray.get([ticket.value for ticket in tickets])
    carried = b"".join([*sent, pickle.dumps(results)])
    assert len(carried) > ROWS * 16
    assert not [mark for mark in MARKS if mark in carried]
    del results

    # What the same search must find: a sealed block, and a value that is handed over in the clear.
    team, clear = runtime_of(pool).team, np.full(100_000, 7.654321, "f4")
    canaries = [clear[:4].tobytes(), b"a line that was printed"]
    team.wait([team.submit(0, jobs.echo, clear), team.submit(0, jobs.say, canaries[1].decode())])
    wanted = [*MARKS, *canaries]
    assert marks_in(object_store(), [*wanted, sealed_block]) == {canaries[0], sealed_block}

    filler = [ray.put(np.zeros(16 << 20, "u1")) for _ in range(6)]
    assert eventually(lambda: marks_in(files_in(cluster, spilled=True), canaries))
    assert marks_in(files_in(cluster, spilled=True), wanted) == {canaries[0]}
    assert marks_in(files_in(cluster, spilled=False), wanted) == {canaries[1]}
    del filler
