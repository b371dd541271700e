"""One random session looks the same to the host, whatever the keys, cells, names and statistics.

GLOVEBOX_SESSIONS=0:20000 plays those seeds in place of the quick run's. To cover a new kind of
request, see docs/leak-tests.md.
"""

import collections
import os
from pathlib import Path

import pytest
from leaks.host import VOIDING
from leaks.planted import LEAKS
from leaks.play import play
from leaks.sayings import SAYINGS
from leaks.sight import difference
from leaks.worlds import World, three_workers

import glovebox.enclave
from glovebox.core.op import OPS
from glovebox.wire.requests import REQUESTS

SEEDS = range(*map(int, os.environ.get("GLOVEBOX_SESSIONS", "0:200").split(":")))


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with three_workers(tmp_path_factory.mktemp("workers")) as started:
        yield started


def compare(workers, seeds, fault=""):
    """A count of what happened. Fails at the first session that tells the worlds apart."""
    tally, faults = collections.Counter(), []
    with World(0, workers, fault) as one, World(1, workers, fault) as other:
        for seed in seeds:
            try:
                first, second = play(one, seed), play(other, seed)
            except Exception as error:
                error.add_note(f"This was session {seed}. Did an enclave crash or hang?")
                raise
            found = difference(first.transcript, second.transcript, first.allowance)
            assert not found, f"the worlds differ in session {seed}, at {found}"
            faults += [(seed, request) for request in first.faults]
            tally += first.tally
        assert [one.process.poll(), other.process.poll()] == [None, None]
        assert one.stop() == other.stop(), "the worlds differ in what they print"
    assert not faults, "these requests met an internal error, and deserve a clear one"
    return tally


@pytest.fixture(scope="module")
def tally(workers):
    return compare(workers, SEEDS)


@pytest.mark.parametrize("kind", REQUESTS)
def test_the_worlds_agree_on_each_kind_of_request_honest_or_not(tally, kind):
    assert tally["answered", kind], f"no session made a `{kind}` request that was answered"
    assert tally["lied", kind]
    assert tally["refused", kind]


def test_the_worlds_agree_without_the_cpp_core(workers):
    compare(workers, SEEDS[:30], "sys.modules['glovebox._native'] = None")


def test_the_sessions_run_every_op(tally):
    assert not [name for name in OPS if not tally["ran", name]]


def test_the_sessions_meet_every_kind_of_refusal_and_news(tally):
    said = [str(key[1]) for key in tally if key[0] == "said"]
    assert not [words for words in SAYINGS if not any(words in text for text in said)]
    assert tally["shares"]
    assert tally["pooled"]
    assert tally["heartbeats"]
    assert tally["may pass"]
    assert tally["evidence"]


def test_the_sessions_void_grants_wherever_the_enclave_can(tally):
    sources = Path(glovebox.enclave.__file__).parent.rglob("*.py")
    text = "".join(path.read_text() for path in sources)
    assert text.count("void_grants_on_error(") - 1 == len(VOIDING)  # One is its definition.
    assert not [kind for kind in VOIDING if not tally["broke", "on plaintext", kind]]
    assert any(tally["broke", "at once", kind] for kind in REQUESTS)


# A session that shows each of the rarer leaks. It is played first, which only saves time.
SHOWN_IN = {
    "a budget that is not debited": 33,
    "a checkpoint that forgets a table": 122,
    "a measurement's noise that follows its sums": 11,
    "a reply that tells how many rows count": 24,
    "a share that is the value itself": 9,
    "a spool that is not encrypted": 82,
    "memory that follows the names": 17,
    "names without a label": 5,
    "rows that are not clipped": 5,
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_tells_the_worlds_apart(workers, leak):
    seeds = range(20 if "print" in LEAKS[leak] else 200)
    seeds = sorted(seeds, key=lambda seed: seed != SHOWN_IN.get(leak))
    with pytest.raises(AssertionError, match="the worlds differ"):
        compare(workers, seeds, LEAKS[leak])
