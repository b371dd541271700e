"""TensorFlow's 64-bit fingerprints of secret integers, by which its layers choose buckets.

They are not cryptographic. A word is an int64 that stands for an unsigned one: sums and products
wrap alike for both. Every case is computed and one is selected, so no value decides the work.
"""

from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import INT64
from glovebox.ops.select import where


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


# The multipliers of FarmHash, and that with which TensorFlow joins two fingerprints.
_K0, _K1, _K2 = map(_signed, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))
_JOIN = _signed(0xC6A4A7935BD1E995)
_WORDS = 3  # They hold the longest text, of 20 bytes.


def _shifted(word: Secret, bits: int) -> Secret:
    shifted: Secret = word // (1 << bits) & (1 << 64 - bits) - 1
    return shifted


def _rotated(word: Secret, bits: int) -> Secret:
    rotated: Secret = _shifted(word, bits) | word * (1 << 64 - bits)
    return rotated


def _mixed(word: Secret) -> Secret:
    mixed: Secret = word ^ _shifted(word, 47)
    return mixed


class _DecimalText:
    """The ASCII text of each integer, which ends at the end of three little-endian words."""

    def __init__(self, x: Secret) -> None:
        negative = x < 0
        # The least int64 has no magnitude of its own, so its last digit is split off first.
        less_one = where(negative, ~x, x)
        units = less_one % 10 + negative
        tens = (less_one // 10 + (units == 10))[..., None]
        # From the left, for each byte but the last. No magnitude reaches the first five.
        powers = np.array([10 ** min(p, 18) for p in range(8 * _WORDS - 2, -1, -1)], INT64)
        count = 1 + (tens >= powers).sum(-1)
        places = np.arange(8 * _WORDS - 1, -1, -1)
        digits = where(
            places == 0, (units % 10)[..., None], tens // np.append(powers, 1) % 10
        ) + ord("0")
        text = where(places < count[..., None], digits, ord("-")) * 256 ** (7 - places % 8)
        self._words = [text[..., 8 * word : 8 * word + 8].sum(-1) for word in range(_WORDS)]
        self.length: Secret = count + negative

    def last(self, words: int) -> Secret:
        """The word that starts so many words before the end."""
        word: Secret = self._words[-words]
        return word

    def at(self, offset: Any) -> Secret:
        """The word that starts at this byte of the text. It has zeros past the end."""
        start = 8 * _WORDS - self.length + offset
        first, second, third = self._words
        low = where(start < 8, first, where(start < 16, second, third))
        high = where(start < 8, second, where(start < 16, third, 0))
        # ASCII leaves each word's sign bit clear, so a division shifts it.
        word: Secret = low // 256 ** (start & 7) | high * 256 ** (~start & 7) * 256
        return word


def of_decimal(x: Secret) -> Secret:
    """FarmHash's Fingerprint64 of each integer's decimal text."""
    text = _DecimalText(x.astype(INT64))
    length, head, tail = text.length, text.at(0), text.last(1)
    factor = length * 2 + _K2

    # From 1 to 3 bytes: the first, the middle and the last.
    middle = where(length == 1, head, head // 256) & 255
    tiny = _mixed(((head & 255) + middle * 256) * _K2 ^ (length + _shifted(tail, 56) * 4) * _K0)
    # Longer texts come down to two words: from 4 to 7 bytes, from 8 to 16, and from 17.
    short = length + (head & 0xFFFFFFFF) * 8, _shifted(tail, 32)
    start = head + _K2
    medium = _rotated(tail, 37) * factor + start, (_rotated(start, 25) + tail) * factor
    start, second, end = head * _K1, text.at(8), tail * factor
    long = (
        _rotated(start + second, 43) + _rotated(end, 30) + text.last(2) * _K2,
        start + _rotated(second + _K2, 18) + end,
    )
    left, right = (
        where(length < 8, a, where(length <= 16, b, c))
        for a, b, c in zip(short, medium, long, strict=True)
    )
    folded = _mixed((right ^ _mixed((left ^ right) * factor)) * factor) * factor
    return where(length < 4, tiny * _K2, folded)


def joined(first: Secret, second: Secret) -> Secret:
    """One fingerprint for an ordered pair of them."""
    return _mixed(_mixed((first ^ _JOIN ^ _mixed(second * _JOIN) * _JOIN) * _JOIN) * _JOIN)


def bucket(word: Secret, count: int) -> Secret:
    """The unsigned word modulo `count`."""
    rest = word % count - where(word < 0, -(2**64) % count, 0)
    return where(rest < 0, rest + count, rest)
