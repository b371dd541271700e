"""Training on a filtered table, and exporting it, look the same however many rows it keeps."""

import keras
import numpy as np
from leaks.sight import difference
from leaks.watching import watching
from twins import compiled, rows

import glovebox as gb
from glovebox.ops.masks import masked

X = rows(24, 3)


def without_ciphertext(reply):
    sizes = {name: len(reply[name]) for name in ("header", "data") if name in reply}
    return reply | sizes


def world(owner, server, kept):
    """The transcript, the size of the exported file, and how many rows the owner finds in it."""
    keep = np.random.default_rng(kept).permutation(24) < kept
    columns = {"x": np.where(keep[:, None], X, np.nan), "y": X[:, 0], "keep": keep}
    with server.connect() as box:
        table = owner.lend(columns, box, server)
        x, y = (masked(table[name], table["keep"]) for name in "xy")
        parts = lambda: [keras.Input((3,)), keras.layers.BatchNormalization(axis=1)]  # noqa: E731
        net = gb.keras.SecretModel(compiled(lambda: keras.Sequential(parts())), box)
        with watching(box, without_ciphertext) as transcript:
            net.fit(x, x * y[:, None], 6, 2, 0, validation_split=0.25)
            scores = net.predict(x, verbose=0)
            box.export({"score": scores, "y": y, "best": y.max()}, path := owner.path())
    return transcript, path.stat().st_size, len(owner.open(path)["score"])


def test_tables_that_keep_different_numbers_of_rows_have_one_transcript(owner, served):
    first, size, found = world(owner, served, 24)
    assert found == 24
    assert {"run", "export_data"} <= {seen.deed for seen in first}
    for kept in (0, 7):
        other, *figures = world(owner, served, kept)
        assert figures == [size, kept]
        assert not difference(first, other, 0)
