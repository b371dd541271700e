"""One random session looks the same to the host, whatever the keys, cells, names and statistics.

GLOVEBOX_SESSIONS=0:20000 plays those seeds in place of the quick run's. To cover a new kind of
request, add a move to moves.py.
"""

import collections
import os

import pytest
from leaks.moves import play
from leaks.sight import difference
from leaks.worlds import World, three_workers

from glovebox.core.op import OPS
from glovebox.enclave.session import REQUESTS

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


def test_the_sessions_run_every_op(tally):
    assert not [name for name in OPS if not tally["ran", name]]


# A few words of each kind of thing that the enclave can say, beside a request's own fields.
SAYINGS = [
    "lets nothing back",
    "lets back only models",
    "this would reveal",
    "has no privacy budget",
    "this run asks for epsilon",
    "steps left",
    "hit an internal error",
    "became void",
    "the request was stopped",
    "this request needs",
    "less memory than its limit",
    "holds no value",
    "altered or damaged",
    "does not open this",
    "is for another table",
    "made for another enclave",
    "key was not given",
    "needs a live grant",
    "not sealed under",
    "speaks protocol",
    "token is missing or wrong",
    "sent a malformed message",
    "leaves for",
    "a wrong product",
    "has stopped answering",
]


def test_the_sessions_meet_every_kind_of_refusal_and_news(tally):
    said = [str(key[1]) for key in tally if key[0] == "said"]
    assert not [words for words in SAYINGS if not any(words in text for text in said)]
    assert tally["shares"]
    assert tally["may pass"]


def around(target, *lines):
    """Code that runs `lines` in place of the function `target`, which they know as `real`."""
    module, name = target.split(":")
    body = "".join(f"    {line}\n" for line in lines)
    return (
        f"import glovebox.{module} as module\nreal = module.{name}\n"
        f"def fault(*args, **options):\n{body}module.{name} = fault"
    )


_CELL = "any(x.size and x.flat[0] > 0 for x in args[0]._inputs)"
LEAKS = {
    "labels in the order of keys": around(
        "sealed.checkpoint:_positions", "return sorted(map(args[1].index, set(args[0])))"
    ),
    "a kernel that fails for some cells": around(
        "enclave.executor:Frame.run", f"assert not {_CELL}", "return real(*args)"
    ),
    "a line in the server's output": around(
        "enclave.executor:Frame.run",
        "print([x.ravel()[:1] for x in args[0]._inputs])",
        "return real(*args)",
    ),
    "a checkpoint that forgets a table": around(
        "enclave.session:seal_checkpoint",
        "tables = {name: sorted(found, key=lambda t: t.id)[:1] for name, found in args[1].items()}",
        "return real(args[0], tables)",
    ),
    "memory that follows the names": around(
        "sealed.records:RecordCipher.open",
        "plain = real(*args)",
        "if args[1] == 0: next(iter(clients)).pool.parent.used += plain.count(0) % 2",
        "return plain",
    )
    + "\nfrom glovebox.enclave.activity import Clients\nadd = Clients.add\n"
    "Clients.add = lambda self: globals().update(clients=self._clients) or add(self)",
    "statistics without a label": around(
        "enclave.uploads:Upload.finish",
        "args[0]._values[-1] = args[0]._values[-1]._replace(label=frozenset())",
        "return real(*args)",
    ),
    "a budget that is not debited": around(
        "enclave.policy:authorize",
        "real([(label, min(size, 1)) for label, size in args[0]])",
    ),
    "a share that is the value itself": around(
        "enclave.shares.routing:routes", "return [r._replace(plain=1) for r in real(*args)]"
    ),
}


@pytest.mark.parametrize("fault", LEAKS.values(), ids=LEAKS)
def test_a_leak_tells_the_worlds_apart(workers, fault):
    with pytest.raises(AssertionError, match="the worlds differ"):
        compare(workers, range(3 if "print" in fault else 200), fault)
