"""The chains look the same to the host on any cells, and use only what the other leak tests try."""

from typing import NamedTuple

import pytest
from chains.chain import Chain
from chains.play import OPERATIONS, SEEDS, play
from chains.sources import RESIDENT_ROWS, STREAMED_ROWS, TINY, drawn, loaded, lopsided
from leaks import canary_cases, canary_run
from leaks.sight import difference
from leaks.test_canary import BEST, GUARDS_ALL
from leaks.test_category_names import shapes
from leaks.watching import watching
from support import Owner, record_requests
from timing import tracer
from timing.programs import check_cases
from timing_requests import TRIALS, WITHOUT_CELLS, as_decoded

from glovebox.core.program import check, decode


class Played(NamedTuple):
    transcript: list
    requests: list
    operations: set


def world(owner, server, seed, frames, sizes=None):
    with (
        loaded(owner, server, frames, sizes) as (box, tables),
        pytest.MonkeyPatch.context() as patch,
    ):
        requests = record_requests(box, patch)
        with watching(box, shapes, shapes) as transcript:
            operations = play(Chain(seed, owner, box, tables))
    return Played(transcript, requests, operations)


def both_worlds(owner, server, seed, streamed=False):
    frames = drawn(seed, STREAMED_ROWS if streamed else RESIDENT_ROWS)
    worlds = frames, list(map(lopsided, frames))
    return [world(owner, server, seed, own, TINY if streamed else None) for own in worlds]


@pytest.fixture(scope="module")
def played(tmp_path_factory, served):
    """For each seed, its chain in both worlds. Every other one is streamed."""
    owner = Owner(tmp_path_factory.mktemp("chains"))
    return {seed: both_worlds(owner, served, seed, n % 2 == 0) for n, seed in enumerate(SEEDS)}


@pytest.fixture(scope="module")
def programs(played):
    requests = (request for first, _ in played.values() for request in first.requests)
    return list(dict.fromkeys(decode(as_decoded(r["define"])) for r in requests if r.get("define")))


def test_two_worlds_have_one_transcript(played):
    for seed, (first, second) in played.items():
        assert not difference(first.transcript, second.transcript, 0), f"in chain {seed}"
    assert set().union(*(first.operations for first, _ in played.values())) == OPERATIONS


def test_a_request_that_depends_on_a_cell_is_caught(owner, served):
    drawn_frames, found = drawn(0, RESIDENT_ROWS), []
    for frames in drawn_frames, list(map(lopsided, drawn_frames)):
        cell = frames[0]["age"].iloc[-1]
        with loaded(owner, served, frames) as (box, tables):
            with watching(box, shapes, shapes) as transcript:
                box.export(tables[0].assign(leak=tables[0]["kg"] + cell), owner.path())
            found.append(transcript)
    assert difference(*found, 0)


def test_every_request_is_traced_and_timed_or_touches_no_cell(played):
    sent = {seen.deed for first, _ in played.values() for seen in first.transcript}
    assert {"run", "spool_data", "fetch_data", "export_data", "names"} <= sent
    assert sent <= {name.split()[0] for name in TRIALS} | WITHOUT_CELLS


def kernels(program):
    """What chooses each instruction's code: the op, the dtypes, and the kind of scan or network."""
    types, found = check(program), set()
    for place, (op, args) in enumerate(program.instructions, len(program.inputs)):
        dtypes = dict.fromkeys(types[value].dtype.name for value in (*args, place))
        form = min(op.keys, 6) if op.name == "lexsort" else getattr(op, "combine", None)
        found.add((op.name, form, *dtypes))
    return found


def test_every_kernel_has_a_case_in_the_canary_trace_and_timing_tests(programs):
    used = set().union(*map(kernels, programs))
    names = {name for name, *_ in used}
    assert {"lexsort", "segment_scan", "scatter_add", "gather"} <= names
    assert used <= set().union(*(kernels(case.program) for case in canary_cases.of_ops(names)))


@pytest.fixture(scope="module")
def cases(programs):
    """Some of the chains' own programs, with their shapes and fusions, that use all the kernels."""
    uses, chosen = {program: kernels(program) for program in programs}, []
    left = set().union(*uses.values())
    while left:
        best = max(uses, key=lambda program: len(uses[program] & left))
        chosen.append(canary_cases.Case(f"program {len(chosen)}", best, []))
        left -= uses[best]
    return chosen


def test_their_programs_show_nothing_that_a_table_left_behind(owner, cases):
    assert list(canary_run.differences(canary_run.CORES[BEST] + GUARDS_ALL, cases, owner)) == []


@pytest.mark.skipif(not tracer.SUPPORTED, reason="the tracer needs x86-64 and Linux")
def test_their_programs_take_one_path_on_any_values(cases):
    check_cases(cases)
