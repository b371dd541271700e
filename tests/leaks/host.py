"""A host that keeps connections and ids, lies at times, and notes all that it sees."""

import collections
import contextlib
import random

import numpy as np
from leaks.lies import ENDLESS, altered
from leaks.sight import Line, Seen, frozen, sealed_view, seen, workers_view
from leaks.worlds import MEMORY, TOKEN, draw_tables

from glovebox.enclave.policy import INTERNAL_ERROR
from glovebox.sealed import seal_grant
from glovebox.wire import codec

HELLO = {"protocol": codec.PROTOCOL, "token": TOKEN}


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
        self.keys = [table.key for table in self.tables if table.is_hosts]
        self.lying = self.dice.choice([0, 0.05, 0.15, 0.4])
        self.transcript, self.tally = [], collections.Counter()
        # The requests that met an internal error, though no program had the op that fails.
        self.faults, self.may_fail = [], False
        self.lines, self.checkpoints, self.ids = [], [], [0]
        # The bytes that the owners' grants let out.
        self.allowance, self.grants, self.grant_key = 0, [], None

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
        self.grants.append((table, seal_grant(table.key, table.policy, self.grant_key)))
        self.allowance += 0 if table.is_hosts else table.policy.reveal_bytes
        return self.grants[-1][1]

    def connect(self, hello=HELLO):
        held = Holdings(Line(self.world.address))
        held.line.send(*codec.encode(hello))
        reply = self.note("a greeting", held.line.receive())
        if "grant_key" not in reply or "nonce" in hello:
            return held.line.close()
        self.grant_key = reply["grant_key"]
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
        self.tally["may pass"] += reply.get("may_pass") is True
        return reply

    def note_file(self, data):
        """One that it has put together from several replies."""
        self.transcript.append(Seen("a file", frozen(sealed_view(data, self.keys))))

    def note_workers(self):
        for worker in self.world.workers:
            views = list(map(workers_view, worker.seen()))
            self.transcript.append(Seen("a worker", views))
            self.tally["shares"] += len(views)

    def ask(self, held, kind, honest=False, **fields):
        """The reply, or None if the enclave refused or was not asked what the caller wanted."""
        request = sent = {"type": kind, **fields}
        if not held.is_open:
            return None
        if not honest and self.dice.random() < self.lying:
            sent = self._lie(request)
        self.may_fail |= "fail" in _ops(fields)
        reply = self._exchange(held, sent)
        if sent is not request:
            self.tally["lied", kind] += 1
        elif "error" not in reply:
            self.tally["answered", kind] += 1
            self.tally.update(("ran", name) for name in _ops(fields) if kind == "run")
        self.tally["refused", kind] += "error" in reply
        if reply.get("text") == INTERNAL_ERROR and not self.may_fail:
            self.faults.append(sent)
        if "hung up" in reply:
            self.hang_up(held)
        good = held.is_open and "error" not in reply and sent.get("type") == kind
        return reply if good else None

    def _lie(self, request):
        match self.dice.randrange(30 if len(request) > 1 else 2):
            case 0:
                return request | {"type": self.dice.choice(["run", "read", "free", "no", 7, None])}
            case 1:
                return request | {"ballast": np.zeros(self.dice.choice([1, MEMORY + 1]), np.uint8)}
        fields = {name: value for name, value in request.items() if name != "type"}
        return {"type": request["type"], **altered(self.dice, fields, self.ids)}

    def _exchange(self, held, request):
        kind = request["type"]
        held.line.send(*codec.encode(request))
        if _is_endless(request):
            held.line.send(codec.HEARTBEAT)
        if kind != "free":
            return self.note(kind, held.line.receive())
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
