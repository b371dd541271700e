"""The tables that a chain starts from, and their way into an enclave under the default grant."""

import contextlib

import numpy as np
import pandas as pd

from glovebox.client.session import Sizes

NAMES = ["east", "north", "south", "west", "Übersee", "far away"]
IDS = [f"{'Pépz'[n % 4]}-{n}" for n in range(60)]
START = pd.Timestamp("1969-12-25")
KINDS = {
    **{"who": "id", "ward": "category", "unit": "category", "seen": "time", "day": "time"},
    **{"age": "number", "kg": "number", "sick": "bool"},
}
# What the host takes for the sizes of a very small enclave. A table of `STREAMED_ROWS` is not kept
# whole, takes several chunks, and is longer than a block of a sort.
TINY = Sizes(limit=32 << 10, resident=4 << 10, window=16 << 10, chunk=16 << 10, piece=64 << 10)
RESIDENT_ROWS, STREAMED_ROWS = (40, 30), (150, 135)


def drawn(seed, lengths):
    return [_drawn(seed, rows, side) for side, rows in enumerate(lengths)]


def _drawn(seed, rows, side):
    """The two sides share some ids and names. Numbers are quarters, so their sums are exact."""
    random = np.random.default_rng([seed, side])

    def gappy(values):
        gaps = random.random(rows) < random.choice([0, 0.1, 0.4])
        return pd.Series(values).mask(gaps & (np.arange(rows) >= 4))

    def among(values):
        """The first four rows fix what is public: the number of names, and the width of ids."""
        shares = random.dirichlet(np.ones(len(values)))
        return gappy(
            np.concatenate([np.resize(values[::-1], 4), random.choice(values, rows - 4, p=shares)])
        )

    days = START + pd.to_timedelta(random.integers(-3, 4, rows) * 61, "D")
    frame = pd.DataFrame(
        {
            "who": among(IDS[20 * side : 40 + 20 * side]),
            "ward": among(NAMES[2 * side : 4 + 2 * side]),
            "unit": among(NAMES[side : 3 + side]),
            "seen": gappy(START + pd.to_timedelta(random.integers(-(10**9), 10**9, rows), "s")),
            "day": gappy(days),
            "age": random.integers(-2, 9, rows).astype(["int64", "int32"][side]),
            "kg": gappy(random.integers(-8, 36, rows) / 4),
            "sick": random.random(rows) < 0.4,
        }
    )
    # A gap counts as a name, and the number of names is public.
    frame.loc[4, ["ward", "unit"]] = None
    return frame.astype({"seen": "M8[us]", "day": "M8[us]"})


def lopsided(frame):
    """The same header, with other names, one id in most rows, and extreme or missing cells."""
    frame = frame.assign(
        **{name: frame[name].str.swapcase().str[::-1] for name in ("ward", "unit")},
        kg=np.resize([np.nan, np.inf, -np.inf, 1e308, 5e-324, np.nan], len(frame)),
        sick=False,
    )
    frame.loc[5:, ["who", "ward", "unit"]] = IDS[25], frame["ward"][0], None
    for name in "seen", "day":  # The dtype of times is public, and is float64 if there is a gap.
        frame.loc[5:, name] = pd.NaT if frame[name].hasnans else frame[name][0]
    frame.loc[5:, "age"] = 2**31 - 1
    return frame


def published(seed):
    """For each table, the columns whose names are not secret."""
    return [((), ()), ((), ["ward", "unit"]), (["ward"], ["ward"])][seed % 3]


@contextlib.contextmanager
def loaded(owner, server, frames, sizes=None, published=((), ())):
    """A connection, and the frames as its tables."""
    with server.connect() as box:
        box._session.sizes = sizes or box._session.sizes
        pairs = zip(frames, published, strict=True)
        paths = [owner.seal(frame, id="who", publish=names) for frame, names in pairs]
        yield box, [box.load(path, grant=owner.grant(path, server)) for path in paths]
