"""One session: the tables are loaded, random moves interleave, and the grants are looked at."""

from leaks.host import Host
from leaks.moves.common import MOVES, RARE, WEIGHTS, blob
from leaks.moves.files import load, mix_tables

from glovebox.sealed.offsets import block_span


def play(world, seed):
    """One session, and the Host that holds what it saw."""
    host = Host(world, seed)
    dice, going = host.dice, []
    try:
        first = host.connect()
        for table in host.tables:
            list(load(host, first, table))
        mix_tables(host, first)
        if seed % 200 < len(RARE):
            list(RARE[seed % 200](host, first) or ())
        for _ in range(dice.randint(10, 60)):
            if not going or (len(going) < 3 and dice.random() < 0.3):
                held = dice.choice(host.lines[:1] + host.lines) if host.lines else host.connect()
                going.append(dice.choices(MOVES, WEIGHTS)[0](host, held) or iter(()))
            if next(chosen := dice.choice(going), "done"):
                going.remove(chosen)
        _ask_after_grants(host)
    finally:
        for held in list(host.lines):
            host.hang_up(held)
    host.note_workers()
    host.note_output()
    return host


def _ask_after_grants(host):
    """Which are void, and what is left of the others."""
    for held in host.lines[1:]:
        host.hang_up(held)
    held = host.lines[0] if host.lines else host.connect()
    host.ask(held, "reserve", True, id=-3, bytes=0)
    host.ask(held, "free", True, ids=host.ids)
    for table, grant in host.grants:
        start = {"grant": grant, "header": table.header.raw, "ids": [-1, -2], "streamed": True}
        if host.ask(held, "load", True, **start) is not None:
            for data in table.file[block_span(table.header, 0)[0] :], b"":
                host.ask(held, "load_data", True, data=blob(data))
            host.ask(held, "budget", True, ids=[-1])
