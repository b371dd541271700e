"""A join looks the same to the host whatever its keys are, in one block and through spools."""

import numpy as np
import pytest
from leaks.sight import difference
from leaks.test_filters import without_ciphertext
from leaks.watching import watching

from glovebox.rows import blocks

ROWS = np.arange(1200.0)
WORLDS = {
    "all match": (ROWS, ROWS[::-1]),
    "none matches": (ROWS, -1 - ROWS),
    "equal or missing": (0 * ROWS, np.resize([0, np.nan], len(ROWS))),
}


def world(owner, server, keys):
    with server.connect() as box:
        left, right = (owner.lend({"key": x, "x": 2 * x}, box, server) for x in keys)
        with watching(box, without_ciphertext, sent=without_ciphertext) as transcript:
            joined = left[left["x"] > 9].merge(right, "left", "key", validate="1:1")
            box.export(joined, owner.path())
    return transcript


@pytest.mark.parametrize("spooled", [False, True])
def test_joins_of_different_keys_have_one_transcript(owner, served, monkeypatch, spooled):
    if spooled:
        monkeypatch.setattr(blocks.Job, "block_rows", lambda *_: 1300)
    first, *others = (world(owner, served, keys) for keys in WORLDS.values())
    assert ("spool_data" in {seen.deed for seen in first}) == spooled
    for other in others:
        assert not difference(first, other, 0)
