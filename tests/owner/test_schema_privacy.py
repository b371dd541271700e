"""Under a schema, one row changes nothing public, and no other row's codes."""

import csv
import dataclasses

import numpy as np
import openpyxl
import pandas as pd
import pytest
from privately import Sums

import glovebox as gb
from glovebox.ops.index import one_hot
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.owner_table import OwnerTableReader

JOBS = ["actor", "clerk", "nurse", "welder"]
SCHEMA = {
    "fields": [
        {"name": "who", "type": "string", "glovebox:role": "id"},
        {"name": "job", "type": "string", "categories": JOBS},
        {"name": "land", "type": "string", "constraints": {"enum": ["DE", "FR"], "required": True}},
        {"name": "grade", "type": "integer", "categories": [1, 2, 3]},
        {"name": "age", "type": "integer", "constraints": {"minimum": 0, "maximum": 120}},
        {"name": "pay", "type": "number"},
        {"name": "ill", "type": "boolean"},
        {"name": "born", "type": "date", "format": "%d/%m/%Y"},
        {"name": "seen", "type": "datetime", "format": "any", "glovebox:dateOrder": "mdy"},
    ],
    "missingValues": ["", "NA"],
}
# For each column: what most rows hold, and what one odd row may hold.
CELLS = {
    "who": (["p1", "p2", "p3"], ["", "x" * 300, "007", "\xe9" * 30]),
    "job": (["clerk", "nurse"], ["actor", "welder", "", "NA", "Clerk", "astronaut" * 700]),
    "land": (["FR"], ["DE", "NA", "", "AT"]),
    "grade": (["2", "3"], ["1", "", "2.5", "9", "two"]),
    "age": (["31", "47", "8"], ["", "31.5", "-4", "9" * 25, "007", "1e3", "0x10", "n/a"]),
    "pay": (["1.250", "3.500", "20"], ["", "1,5", "1.234,5", "$4", "inf", "1e999", "12%"]),
    "ill": (["true", "false"], ["", "yes", "1", "2"]),
    "born": (
        ["01/02/1990", "11/12/2001"],
        ["", "13/01/1990", "01/13/1990", "1990-02-01", "1/2/90"],
    ),
    "seen": (["03/04/2024 10:00"], ["", "13/04/2024 10:00", "2024-04-03T10:00:00.5+02:00", "noon"]),
}
TYPED = {
    "who": ([1, 2, 3], [None, 10**15]),
    "job": (["clerk", "nurse"], ["actor", "welder", None, "astronaut"]),
    "land": (["FR"], ["DE", None]),
    "grade": ([2, 3], [1, None, 2.5, 9]),
    "age": ([31, 47, 8], [None, 31.5, -4, 2**62]),
    "pay": ([1, 20], [None, 0.1, np.inf]),
    "ill": ([True, False], [None]),
    "born": ([pd.Timestamp("1990-02-01")], [None, pd.Timestamp("1990-02-01 12:00")]),
    "seen": ([pd.Timestamp("2024-03-04")], [None, pd.Timestamp("2024-03-04 10:00:00.25")]),
}


def saved(rows, form, path):
    if form in ("frame", "parquet"):
        frame = pd.DataFrame(rows, columns=list(TYPED))
        return frame if form == "frame" else (frame.to_parquet(path), path)[1]
    rows = rows if form == "headless" else [list(CELLS), *rows]
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        with open(path, "w", newline="", encoding="utf-8") as stream:
            csv.writer(stream, delimiter=";" if form == "semicolons" else ",").writerows(rows)
    return path


def contents(path, key):
    """All that is public but the random id, and each column as the enclave gets it."""
    with open(path, "rb") as stream:
        header = read_header(stream)
        reader = OwnerTableReader(header, read_owner_key(key).table_key(header.tables[0]))
        (block,) = reader.feed(stream.read())
    public = dataclasses.replace(header, raw=b"", tables=())
    return (public, len(header.raw), path.stat().st_size), block


@pytest.mark.parametrize("form", ["csv", "semicolons", "headless", "xlsx", "frame", "parquet"])
@pytest.mark.parametrize("seed", range(20))
def test_one_row_changes_nothing_public_and_no_other_row(owner, form, seed):
    random = np.random.default_rng(seed)
    pools = list((TYPED if form in ("frame", "parquet") else CELLS).values())

    def row(odd):
        choices = [pool[int(random.random() < odd)] for pool in pools]
        return [options[random.integers(len(options))] for options in choices]

    rows = [row(odd=0) for _ in range(random.integers(4, 30))]
    place = [0, len(rows), random.integers(len(rows))][seed % 3]
    worlds = [[*rows[:place], row(odd), *rows[place:]] for odd in (0.2, 0.9)]
    options = {"schema": SCHEMA, "header": False if form == "headless" else None}
    sealed = [owner.seal(saved(world, form, owner.path()), **options) for world in worlds]
    (public, block), (other_public, other_block) = (contents(path, owner.key) for path in sealed)
    assert public == other_public
    assert all(column.declared for column in public[0].columns)
    assert public[0].rows == len(rows) + 1
    for ours, theirs in zip(block, other_block, strict=True):
        assert np.delete(ours, place, 0).tobytes() == np.delete(theirs, place, 0).tobytes()


def right_guesses(owner, remote, served, runs, ask, **options):
    """How often a run at epsilon 0.1 tells if the last of 2,000 rows is an actor or a welder."""
    right = 0
    for job in ("actor", "welder"):
        sealed = owner.seal(
            {"job": [*np.resize(["clerk", "nurse"], 1999).tolist(), job]}, **options
        )
        grant = owner.grant(sealed, served, epsilon=runs / 10, delta=runs * 1e-7)
        table = remote.load(sealed, grant=grant)
        for _ in range(runs // 2):
            right += ask(remote, table) == job
    return right


def noisy_counts(box, codes):
    run = Sums(box, [codes], lambda row: [one_hot(row, 4)], gb.Privacy(0.1, 1e-7, 1))
    return run.step()[0].ravel()


def by_the_other_rows(box, table):
    """An actor takes code 0 from the clerks."""
    return "actor" if noisy_counts(box, table["job"][:-1])[0] < 500 else "welder"


def by_the_row_itself(box, table):
    counts = noisy_counts(box, table["job"][-1:])
    return "actor" if counts[0] > counts[3] else "welder"


def test_without_a_schema_the_other_rows_give_the_actor_away(owner, remote, served):
    assert right_guesses(owner, remote, served, 40, by_the_other_rows) == 40


@pytest.mark.parametrize("ask", [by_the_other_rows, by_the_row_itself])
def test_with_a_schema_the_guess_is_no_better_than_epsilon_allows(owner, remote, served, ask):
    schema = {"fields": [{"name": "job", "type": "string", "categories": JOBS}]}
    # Epsilon allows 55 in 100. At that rate, over 266 in 400 happens once in a million tries.
    assert right_guesses(owner, remote, served, 400, ask, schema=schema) <= 266
