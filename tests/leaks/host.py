"""A host that keeps connections and ids, lies at times, and notes all that it sees."""

import collections
import contextlib
import random

import numpy as np
from leaks.lies import ENDLESS, WRONG, altered
from leaks.sight import (
    Keys,
    Line,
    Seen,
    frozen,
    greeting_view,
    header_of,
    pooled_view,
    sealed_view,
    seen,
    shares_in,
    workers_view,
)
from leaks.worlds import HELLO, MEMORY, draw_tables

from glovebox.enclave.policy import INTERNAL_ERROR
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.person_grant import seal_persons
from glovebox.wire import codec

# Each kind of request that can void a grant, and how often the host has it fail.
VOIDING = ["run", "export_data", "spool_data", "fetch_data", "private_steps", "measure_rows"]
_BREAKS = dict.fromkeys(VOIDING, 0.02) | {"run": 0.003, "private_steps": 0.12, "measure_rows": 0.06}


class Holdings:
    """A line, and what the host believes the enclave to hold for it."""

    def __init__(self, line):
        self.line, self.is_open = line, True
        # The type of each value, the ids of each whole table's columns, and each source's file.
        self.values, self.columns, self.sources = {}, [], {}
        self.others, self.runs = [], []


class Host:
    """What it does follows from its seed and from what it has seen, but for released values."""

    def __init__(self, world, seed):
        self.world, self.dice = world, random.Random(seed)
        self.tables = draw_tables(self.dice, seed, world)
        owners = [table for table in self.tables if not table.is_hosts]
        self.keys = Keys([t.key for t in self.tables if t.is_hosts], [t.key for t in owners])
        # An owner who names workers trusts them not to put their shares together.
        self.may_pool = all(table.policy.open or not table.policy.workers for table in owners)
        # The first request of these kinds is tried in each of its WRONG ways.
        self.probed = set(self.dice.choices([*WRONG, "fetch_data", "fetch_data"], k=2))
        self.used_once, self.breaks = set(), _BREAKS
        self.lying = self.dice.choice([0, 0.05, 0.15, 0.4])
        self.transcript, self.tally = [], collections.Counter()
        # The requests that met an internal error, though the host had asked for no failure.
        self.faults, self.may_fail = [], False
        self.lines, self.checkpoints, self.ids = [], [], [0]
        # The bytes that the owners' grants let out.
        self.allowance, self.grants = 0, []
        # What comes with each grant: whose each row is, encrypted, or else nothing.
        self.persons = {}

    def new_ids(self, count):
        """Now and then one is in use already."""
        for _ in range(count):
            reused = self.dice.random() < self.lying / 10
            self.ids.append(self.dice.choice(self.ids) if reused else len(self.ids))
        return self.ids[len(self.ids) - count :]

    def grant(self, table):
        """One that it has for the table, or else a new one."""
        found = [grant for owned, grant in self.grants if owned is table]
        if found and self.dice.random() < 0.9:
            return self.dice.choice(found)
        id, persons = seal_persons(table.key, table.persons) if table.policy.person else (b"", b"")
        grant = seal_grant(table.key, table.policy, self.world.grant_key, id)
        self.grants.append((table, grant))
        self.persons[grant] = persons
        self.allowance += 0 if table.is_hosts else table.policy.reveal_bytes
        return grant

    def connect(self, hello=HELLO):
        held = Holdings(Line(self.world.address))
        held.line.send(*codec.encode(hello))
        reply = self.note("a greeting", greeting_view(held.line.receive(), hello, self.world))
        self.tally["evidence"] += "nonce" in hello and "error" not in reply
        if "grant_key" not in reply or "nonce" in hello:
            return held.line.close()
        self.lines.append(held)
        return held

    def hang_up(self, held):
        held.line.close()
        held.is_open = False
        self.lines.remove(held)

    def note(self, deed, reply):
        self.transcript.append(seen(deed, reply, self.keys))
        for text in [reply.get("text"), *reply.get("news", ()), *reply.get("lines", ())]:
            self.tally["said", text] += 1
        for name in {"header", "data"} & set(reply):
            if header := header_of(bytes(reply[name])):
                self._note_fresh(header.salt or header.tables)
        self.tally["may pass"] += reply.get("may_pass") is True
        return reply

    def note_file(self, data, whole=False):
        """One that it has put together from several replies."""
        self.transcript.append(Seen("a file", frozen(sealed_view(data, self.keys, whole))))

    def note_output(self):
        self.transcript.append(Seen("the server's output", self.world.printed()))

    def note_workers(self, complete=True):
        """`complete` says that each of them has recorded all that it was sent."""
        everything = []
        for place, worker in enumerate(self.world.workers):
            everything += (requests := worker.seen())
            self.transcript.append(Seen("a worker", list(map(workers_view, requests))))
            for shares in (s for request in requests for s in shares_in(request).values()):
                for seed in (part for part in shares.parts if isinstance(part, bytes)):
                    self._note_fresh((place, seed))
        self.tally["shares"] += len(everything)
        if complete and self.may_pool:
            self.transcript.append(Seen("all workers", pooled_view(everything)))
            self.tally["pooled"] += len(everything)

    def _note_fresh(self, randomness):
        """A salt or a seed that comes twice hides nothing, and so counts as a difference."""
        if randomness in self.used_once:
            self.transcript.append(Seen("a salt or a seed used twice", self.world.number))
        self.used_once.add(randomness)

    def ask(self, held, kind, honest=False, **fields):
        """The reply, or None if the enclave refused or was not asked what the caller wanted."""
        request = sent = {"type": kind, **fields}
        if not held.is_open:
            return None
        self.may_fail |= "fail" in _ops(fields)
        if not honest and kind in self.probed:
            self.probed.remove(kind)
            changes = WRONG[kind](request)
            for change in self.dice.sample(changes, len(changes)):
                self._exchange(held, request | change)
        if not honest and self.dice.random() < self.lying:
            sent = self._lie(request)
        elif not honest and self.dice.random() < self.breaks.get(kind, 0.001):
            sent = request | {"breaks": self.dice.choice(["at once", *["on plaintext"] * 5])}
            self.may_fail = True
        reply = self._exchange(held, sent)
        if "breaks" in sent:
            self.tally["broke", sent["breaks"], kind] += reply.get("text") == INTERNAL_ERROR
        elif sent is not request:
            self.tally["lied", kind] += 1
        elif "error" not in reply:
            self.tally["answered", kind] += 1
            self.tally.update(("ran", name) for name in _ops(fields) if kind == "run")
        self.tally["refused", kind] += "error" in reply
        if "hung up" in reply:
            self.hang_up(held)
        good = held.is_open and "error" not in reply and sent.get("type") == kind
        return reply if good else None

    def _lie(self, request):
        match self.dice.randrange(30 if len(request) > 1 else 2):
            case 0:
                return request | {"type": self.dice.choice(["run", "read", "free", "no", 7, None])}
            case 1:
                (size,) = self.dice.choices([1, MEMORY * 13 // 16, MEMORY + 1], [3, 1, 1])
                return request | {"ballast": np.zeros(size, np.uint8)}
        fields = {name: value for name, value in request.items() if name != "type"}
        return {"type": request["type"], **altered(self.dice, fields, self.ids)}

    def _exchange(self, held, request):
        kind = request["type"]
        if not _is_endless(request):
            held.line.send(*codec.encode(request))
        elif self.may_fail:  # A heartbeat would race with a kernel that fails.
            held.line.send(*codec.encode(request | {"stopped": True}))
        else:
            held.line.send(*codec.encode(request))
            held.line.send(codec.HEARTBEAT)
            self.tally["heartbeats"] += 1
        if kind != "free":
            reply = self.note(kind, held.line.receive())
            if reply.get("text") == INTERNAL_ERROR and not self.may_fail:
                self.faults.append(request)
            return reply
        # Only a refusal of `free` is answered, so another request marks the end.
        held.line.send(*codec.encode({"type": "memory"}))
        reply = self.note(kind, held.line.receive())
        return reply | self.note(kind, held.line.receive()) if "error" in reply else reply


def _ops(fields):
    return [name for name, _, _ in fields["define"][1]] if "define" in fields else []


def _is_endless(request):
    with contextlib.suppress(TypeError, LookupError, ValueError):
        steps = request["steps"] if request["type"] == "private_steps" else request["loop"][0]
        return bool(steps >= ENDLESS // 2)
    return False
