"""A pool without Ray: real enclaves, and a thread in place of each actor."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import glovebox as gb
from glovebox.client.connection import Connection
from glovebox.client.embedded import Child
from glovebox.client.runtime import Runtime
from glovebox.client.seat import MemberLostError, Seat
from glovebox.client.team import Orders, Ticket, replace_in, settled
from glovebox.errors import EnclaveError
from glovebox.host import runtime_of
from glovebox.pooling.lead import Contact
from glovebox.pooling.pooled import PooledEnclave
from glovebox.pooling.tables import SealedFile
from glovebox.rows.reductions import reduce_streams


def carried(value):
    """As Ray would hand it over, so that a job cannot rely on sharing the driver's objects."""
    return pickle.loads(pickle.dumps(value))


class FileCopy:
    def __init__(self, path):
        self.path = path

    def __call__(self, spans):
        return SealedFile(self.path).read(spans)


class Threads:
    def __init__(self, size, memory, timeout):
        with ThreadPoolExecutor(size) as starting:
            self.children = list(
                starting.map(lambda _: Child(30, memory=memory, threads=1), range(size))
            )
        self.contacts, self.seats, self.actor_pids = [], [], [os.getpid()] * size
        for rank, child in enumerate(self.children):
            own = child.address, child.fingerprint, child.token
            connection = Connection(*own, timeout)
            self.contacts.append(Contact(*own, connection.grant_key, child.process.pid))
            self.seats.append(Seat(rank, Runtime(connection, None, reduce_streams)))
        self.queues = [ThreadPoolExecutor(1) for _ in range(size)]
        self.orders = Orders()
        self.ending = threading.Lock()
        # Called on the member's thread: before(rank, job, args), and after(rank, job, result),
        # which returns the result to hand on.
        self.before = lambda rank, job, args: None
        self.after = lambda rank, job, result: result

    def submit(self, rank, serial, job, args):
        tickets = []
        args = replace_in(args, Ticket, lambda own: tickets.append(own) or slice(len(tickets) - 1))
        job, args, result = carried(job), carried(args), []

        def fetch(place):
            ticket = tickets[place.stop]
            while not wait([ticket.status], 0.02).done:
                if ticket.rank in self.orders.lost:
                    raise MemberLostError("it gave no result", ticket.rank)
            if error := ticket.status.result():
                raise error
            return self.get(ticket)

        def run():
            try:
                if self.orders.cancels(serial):
                    raise EnclaveError("this job was cancelled after an error in another")
                given = replace_in(args, slice, fetch) if tickets else args
                self.before(rank, job, given)
                found = self.seats[rank].perform(job, given)
                result.append(pickle.dumps(self.after(rank, job, found)))
            except Exception as error:
                return error

        return Ticket(rank, self.queues[rank].submit(run), result)

    def ping(self, rank, orders):
        self.orders = orders
        ended = self.children[rank].process.poll() is not None
        return settled(MemberLostError("its enclave's process has ended", rank) if ended else None)

    def put(self, value):
        return [pickle.dumps(value)]

    def get(self, ticket):
        return pickle.loads(ticket.value[0])

    def end(self, rank):
        with self.ending:
            self.children[rank].stop()

    def file_reader(self, path, header, size):
        return FileCopy(path)

    def close(self):
        for rank, queue in enumerate(self.queues):
            self.end(rank)
            queue.shutdown(wait=False, cancel_futures=True)


class ThreadPool(PooledEnclave):
    """Has all of `gb.ray.Pool` but Ray. `threads.before` and `threads.after` watch its jobs."""

    def __init__(self, size=2, *, memory=None, timeout=30):
        self.threads = Threads(size, memory, timeout)
        super().__init__(self.threads, timeout)
        self.team = runtime_of(self).team

    def kill(self, rank):
        self.threads.end(rank)

    def pause(self, rank):
        process = self.threads.children[rank].process
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)


def grant_to(pool, owner, sealed, **policy):
    """The owner's grant file for the pool's living members."""
    fingerprint = pool.write_roster(roster := owner.path())
    gb.owner.grant(
        sealed, owner.key, path := owner.path(), roster=roster, trust_key=fingerprint, **policy
    )
    return path


def lend_to(pool, owner, columns, **policy):
    sealed = owner.seal(columns)
    return pool.load(sealed, grant=grant_to(pool, owner, sealed, **policy))
