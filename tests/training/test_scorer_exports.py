"""What goes into a scorer: statistics and weights, but no rows, and nothing for the host to see."""

import re
import shutil

import numpy as np
import pytest
from leaks.sight import Keys, frozen, seen
from scorers import Parts, export
from support import ROOT, Owner, Served, people

import glovebox as gb
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.header import MAC_SIZE, header_size

TRAIN, NEW = people(), people(7, seed=1)
HOURS, AGE = TRAIN["hours"], TRAIN["age"]

FROZEN = {
    "moments": (lambda t, x: (x - x.mean()) / x.std(), (NEW["hours"] - HOURS.mean()) / HOURS.std()),
    "median": (lambda t, x: x - gb.sort(x)[20], NEW["hours"] - np.sort(HOURS)[20]),
    "product": (lambda t, x: x * (x @ x), NEW["hours"] * (HOURS @ HOURS)),
    "part": (lambda t, x: x[::2] / x[:9].max(), NEW["hours"] / HOURS[:9].max()),
    "ones": (lambda t, x: x + np.ones(40), NEW["hours"] + 1),
    "by group": (
        lambda t, x: gb.take(x @ t.features(["job"]), t["job"]),
        [HOURS[TRAIN["job"] == job].sum() for job in NEW["job"]],
    ),
}


@pytest.mark.parametrize(("features", "expected"), FROZEN.values(), ids=FROZEN)
def test_statistics_keep_their_values_and_no_row_is_stored(box, owner, features, expected):
    table = owner.lend(TRAIN, box)
    scorer = export(box, box.compute(features(table, table["hours"])), owner.path())
    np.testing.assert_allclose(gb.owner.score(scorer, NEW, owner.key)["score"], expected)
    weights = [a for name, a in Parts(scorer, owner.key).arrays.items() if "weight" in name]
    assert sum(weight.size for weight in weights) <= 3


REFUSED = {
    "running sum": (lambda t, x: gb.cumsum(x), "mixes the table's rows"),
    "sort": (lambda t, x: gb.sort(x), "mixes the table's rows"),
    "join": (lambda t, x: gb.concatenate([x[:5], x[9:]]), "mixes the table's rows"),
    "window": (lambda t, x: gb.sliding_window_view(x, 3, axis=0), "mixes the table's rows"),
    "lag": (lambda t, x: x[1:] - x[:-1], "several rows"),
    "plain array": (lambda t, x: x * np.arange(40), "an entry for each row"),
    "neighbours": (lambda t, x: abs(x[:, None] - x[None, :30]).min(1), "holds no rows"),
    "first row": (lambda t, x: x - x[0], "holds no rows"),
    "lookup": (lambda t, x: gb.take(x, t["rich"]), "holds no rows"),
    "row sums": (lambda t, x: gb.take(t[["age", "hours"]].sum(1), t["rich"]), "holds no rows"),
    "sorted rows": (lambda t, x: (x[:, None] > gb.sort(x)).mean(1), "holds no rows"),
}


@pytest.mark.parametrize(("features", "words"), REFUSED.values(), ids=REFUSED)
def test_features_that_need_other_rows_are_refused(box, owner, features, words):
    table, path = owner.lend(TRAIN, box), owner.path()
    with pytest.raises(gb.UnsupportedError, match=words):
        export(box, features(table, table["hours"]), path)
    assert not path.exists()


def test_the_columns_come_from_one_table(box, owner):
    first, second = owner.lend(TRAIN, box), owner.lend(TRAIN, box)
    with pytest.raises(gb.UnsupportedError, match="comes from 2"):
        export(box, first["age"] + second["age"], owner.path())


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: x - x.mean(), "rest of its batch"),
        (lambda x: gb.cumsum(x), "rest of its batch"),
        (lambda x: x / len(x), "rest of its batch"),
        (lambda x: x.sum(), "start with the batch axis"),
        (lambda x: {"a\nb": x}, "printable"),
    ],
)
def test_a_model_that_gives_no_scores_for_one_row_is_refused(box, owner, model, words):
    with pytest.raises(gb.UnsupportedError, match=words):
        export(box, owner.lend(TRAIN, box)["hours"], owner.path(), model)


def test_only_the_columns_that_the_outputs_depend_on_are_needed(box, owner):
    table = owner.lend(TRAIN, box)
    scorer = export(box, {name: table[name] for name in table}, owner.path(), lambda x: x["age"])
    assert list(gb.owner.score(scorer, {"age": [3, 4]}, owner.key)["score"]) == [3, 4]


def test_a_table_of_format_1_gives_a_scorer(box, tmp_path):
    folder = shutil.copytree(ROOT / "tests/sealed/fixtures/v1", tmp_path / "v1")
    sealed, key = folder / "table.sealed", folder / "owner.key"
    table = box.load(sealed, key=key)
    x = table.features(list(table))
    scores = gb.owner.score(export(box, x, folder / "s"), gb.owner.open(sealed, key), key)
    np.testing.assert_allclose(scores["score"], box.decrypt(x), 1e-6)


def test_the_host_sees_the_same_export_whatever_the_key_cells_and_names(tmp_path, monkeypatch):
    transcripts = []
    for world in range(2):
        owner, cells = Owner(tmp_path / str(world)), people(seed=world)
        cells["job"] = np.char.add(cells["job"], "é" * world)
        cells["hours"][: 9 * world] = np.nan
        sealed = owner.seal(cells)
        with sealed.open("rb") as stream:
            (id,) = (header := read_header(stream)).tables
        legend = sealed.read_bytes()[: len(header.raw) + header.names_size]
        keys, transcript = Keys([], [read_owner_key(owner.key).table_key(id)]), []
        with Served() as served, served.connect() as box:
            table = box.load(sealed, grant=owner.grant(sealed, served))
            connection = box._session.connection

            def request(message, send=connection.request, transcript=transcript, keys=keys):
                reply = send(message)
                if message["type"] != "free":
                    # Table ids and salts are random, and a header's size follows from its fields.
                    view = seen(message["type"], reply, keys).reply
                    transcript.append(
                        (message["type"], len(reply["header"]) if "header" in reply else view)
                    )
                return reply

            monkeypatch.setattr(connection, "request", request)
            x = table.features(["age", "hours", "job"])
            scorer = export(box, x - x.mean(0), owner.path(), lambda x: x @ np.arange(5.0))
        file = scorer.read_bytes()
        with scorer.open("rb") as stream:
            result = read_header(stream)
        assert legend[-64:] not in file
        public = file[: header_size(file) - MAC_SIZE].replace(id, b"").replace(result.salt, b"")
        transcripts.append((frozen(transcript), public, len(file)))
        assert not re.search(b"nurse|clerk|welder", file)
    assert "export_data" in str(transcripts[0])
    assert transcripts[0] == transcripts[1]
