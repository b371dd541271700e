"""Turns an honest request into a dishonest one, the same way in both worlds."""

import msgpack
import numpy as np

from glovebox.sealed.header import MAC_SIZE, MAGIC, PREAMBLE_SIZE

# No loop of so many steps ends by itself.
ENDLESS = 10**9
_STRAYS = [None, True, -1, 0, 1, 2, ENDLESS, 2**62, 0.5, np.nan, "", "float32", b"", [], [0], {}]


def altered(dice, value, ids):
    """`value` with one part changed. `ids` are those that the host has used."""
    if isinstance(value, dict | list | tuple) and value and dice.random() < 0.95:
        return _within(dice, value, ids)
    if dice.random() < 0.25 and not isinstance(value, dict):
        return dice.choice(_STRAYS)
    match value:
        case bool():
            return not value
        case int():
            return dice.choice([value + 1, value - 1, -value, ENDLESS, *dice.choices(ids, k=3)])
        case float():
            return dice.choice([0.0, -value, value * 2, value / 2, 1e-9, 1e300, np.inf])
        case bytes() if value.startswith(MAGIC) and dice.random() < 0.7:
            body = msgpack.unpackb(value[PREAMBLE_SIZE:-MAC_SIZE])
            packed = msgpack.packb(_within(dice, body, ids))
            size = len(packed).to_bytes(4, "little")
            return value[: PREAMBLE_SIZE - 4] + size + packed + value[-MAC_SIZE:]
        case bytes():
            return _array(dice, np.frombuffer(value, np.uint8)).tobytes()
        case np.ndarray():
            return _array(dice, value)
        case str():
            return dice.choice(["int32", "float64", "add", "inv", "c0", value + "x"])
    return value


def _within(dice, whole, ids):
    copy = dict(whole) if isinstance(whole, dict) else list(whole)
    places = list(copy) if isinstance(copy, dict) else range(len(copy))
    place, other, roll = dice.choice(places), dice.choice(places), dice.random()
    if roll < 0.1:
        del copy[place]
    elif roll < 0.2:
        copy[place], copy[other] = copy[other], copy[place]
    elif roll < 0.25 and isinstance(copy, list):
        copy.append(copy[place])
    else:
        copy[place] = altered(dice, copy[place], ids)
    return copy


def _array(dice, array):
    flat = array.ravel()
    if not flat.size or dice.random() < 0.5:
        cut = dice.randint(0, flat.size)
        return dice.choice([flat[:cut], flat[cut:], np.concatenate([flat, flat[:cut]])])
    raw = flat.view(np.uint8).copy()
    raw[dice.randrange(dice.choice([min(20, raw.size), raw.size]))] ^= 1 << dice.randrange(8)
    return raw.view(array.dtype).reshape(array.shape)
