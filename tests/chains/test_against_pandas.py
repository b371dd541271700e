"""Random chains of table operations give pandas's answer, under the default grant.

GLOVEBOX_CHAINS=0:300 plays those seeds in place of the quick run's.
"""

import dataclasses

import pytest
from chains import row_steps, table_steps
from chains.chain import Chain
from chains.play import OPERATIONS, SEEDS, play
from chains.sources import RESIDENT_ROWS, STREAMED_ROWS, TINY, drawn, loaded, published

from glovebox.core.secret import node_of
from glovebox.frame.group_keys import Keys
from glovebox.frame.table import Table
from glovebox.rows.shelf import Shelf


def test_chains_on_resident_tables(owner, served):
    ran = set()
    for seed in SEEDS:
        frames = drawn(seed, RESIDENT_ROWS)
        with loaded(owner, served, frames, published=published(seed)) as (box, tables):
            assert not any(node_of(table["age"]).streamed for table in tables)
            ran |= play(Chain(seed, owner, box, tables, frames))
    assert ran == OPERATIONS


def test_chains_on_streamed_tables(owner, served, monkeypatch):
    ran, spooled, put = set(), set(), Shelf.put

    def watched(shelf, pieces):
        places = put(shelf, pieces)
        if isinstance(places[0], range):  # These are rows of a temporary file.
            spooled.add(chain.done[-1][0])
        return places

    monkeypatch.setattr(Shelf, "put", watched)
    for seed in SEEDS:
        frames = drawn(seed, STREAMED_ROWS)
        with loaded(owner, served, frames, TINY, published(seed)) as (box, tables):
            assert all(node_of(table["age"]).streamed for table in tables)
            ran |= play(chain := Chain(seed, owner, box, tables, frames))
    assert ran == OPERATIONS
    for words in "sort_values", "drop_duplicates", "inner merge", "left merge", "by ids":
        assert any(words in operation for operation in spooled), words


def _gaps_always_last(right):
    return lambda table, by, **options: right(table, by, **options | {"na_position": "last"})


def _takes_another_duplicate(right):
    def wrong(table, other, *options):
        return right(table, other.sort_values(other.columns[-1], ascending=False), *options)

    return wrong


def _counts_dropped_rows(right):
    return lambda keys, rows, wanted: right(keys, dataclasses.replace(rows, mask=None), wanted)


@pytest.mark.parametrize(
    ("home", "method", "fault", "step"),
    [
        (Table, "sort_values", _gaps_always_last, row_steps.sort_values),
        (Table, "merge", _takes_another_duplicate, table_steps.left_merge),
        (Keys, "summary", _counts_dropped_rows, table_steps.value_counts),
    ],
)
def test_a_wrong_operation_is_caught(owner, served, monkeypatch, home, method, fault, step):
    def run():
        for seed in range(10):
            chain = Chain(seed, owner, box, tables, frames)
            row_steps.filter_rows(chain)
            step(chain)
            chain.check()

    monkeypatch.setattr(home, method, fault(getattr(home, method)))
    frames = drawn(0, RESIDENT_ROWS)
    with (
        loaded(owner, served, frames) as (box, tables),
        pytest.raises(AssertionError, match="differs from pandas's"),
    ):
        run()
