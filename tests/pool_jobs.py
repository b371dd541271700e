"""Small jobs for a pool's members. Ray's processes import them from here."""

import os
import signal
import threading
from contextlib import suppress

from glovebox.core.secret import node_of
from glovebox.host import runtime_of
from glovebox.rows.member_tables import source_at


def digest_of(column):
    return node_of(column).op.source.header.digest


def sum_rows(seat, rows, digest, column):
    (values,) = source_at(seat, digest).fetch([column], rows)
    (total,) = seat.runtime.handles([seat.runtime.stored(values).sum()])
    return seat.seal({"sum": total})


def add_up(seat, parcels):
    total = sum(seat.runtime.stored(seat.unseal(parcel)["sum"]) for parcel in parcels)
    return seat.seal({"sum": seat.runtime.handles([total])[0]})


def rank_of(seat):
    return seat.rank


def echo(seat, value):
    return value


def remember(seat, name, value):
    seat.state[name] = value


def state_of(seat):
    return dict(seat.state)


def environment(seat):
    return dict(os.environ)


def say(seat, text):
    print(text, flush=True)


def memory_limit(seat):
    return seat.session.sizes.limit


def fail(seat, error):
    raise error


def never_end(seat):
    threading.Event().wait()


def sum_and_signal(seat, rows, digest, column, signals):
    """`signals` gives, for some ranks, a process and what to send it in the middle of a shard."""
    if seat.rank in signals:
        pid, number = signals[seat.rank]
        with suppress(FileNotFoundError, ProcessLookupError):  # An earlier shard has ended it.
            os.kill(pid, number)
            while number == signal.SIGSTOP and _state(pid) != "T":
                pass
    return sum_rows(seat, rows, digest, column)


def _state(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


def opened(pool, parcel):
    """The plain value of a parcel's sum."""
    from glovebox.client.parcels import unseal

    runtime = runtime_of(pool)
    return pool.decrypt(runtime.stored(unseal(runtime.session, parcel)["sum"]))


def is_running(pid):
    try:
        return _state(pid) != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def listening(process):
    """The addresses that a psutil process listens on."""
    import psutil

    try:
        return [own.laddr for own in process.net_connections() if own.status == "LISTEN"]
    except psutil.NoSuchProcess:
        return []
