"""What stands for a tensor of strings in a replay. The enclave itself holds only numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, INT64, Array, Shape
from glovebox.ops.origins import ColumnError, by_name, origins
from glovebox.ops.vocabulary import look_up
from glovebox.primitives.index import gather

# The text of a cell that was not among its column's categories, as the owner reads it.
UNSEEN_NAME = b"(unseen)"


@dataclass(frozen=True, eq=False)
class Text:
    """Each string is `names[numbers]`. Without names, it is the number's own decimal text."""

    numbers: Secret
    names: Array | None = None

    @property
    def shape(self) -> Shape:
        return self.numbers.shape

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise ColumnError(
            "this gives strings, which a Secret cannot hold. Return the indices, and leave out "
            "the last step, such as a StringLookup with invert=True"
        )

    def look_up(self, keys: Array, values: Array, default: Any) -> Secret:
        """For each string, the value of the key that equals it, or `default`."""
        if self.names is None:
            kept = [place for place, key in enumerate(keys) if is_decimal(key)]
            numbers = np.array([int(keys[place]) for place in kept], INT64)
            return look_up(numbers, values[kept], self.numbers, default)
        value_of = dict(zip(keys.tolist(), values.tolist(), strict=True))
        table = [value_of.get(name, default) for name in self.names]
        return gather(constant(np.array(table, values.dtype)), self.numbers)


def strings(names: Sequence[bytes]) -> Array:
    return np.array(names, object)


def is_decimal(text: bytes) -> bool:
    """Whether this is how TensorFlow writes some int64."""
    if len(text) > 20 or not text.removeprefix(b"-").isdigit():
        return False
    return b"%d" % int(text) == text and -(2**63) <= int(text) < 2**63


def as_text(value: Any) -> Text:
    """Plain strings, category codes as their names, or whole numbers as their digits."""
    if isinstance(value, Text):
        return value
    if isinstance(value, np.ndarray):
        names, places = np.unique(value.astype(object), return_inverse=True)
        return Text(constant(places.reshape(value.shape), INT32), names)
    sources = origins(value)
    if any(origin.is_codes for origin in sources):
        codes, origin = by_name(value)
        return Text(codes + 1, strings([UNSEEN_NAME, *map(str.encode, origin.public_names())]))
    if value.dtype.kind != "i":
        raise ColumnError(
            f"{sources[0].title} holds {value.dtype} values, where the model takes strings. Ask "
            "the owner to seal it with --categorical and --publish, or with --schema"
        )
    return Text(value)


def on_common_names(texts: Sequence[Text]) -> tuple[list[Secret], Array | None]:
    """The numbers of each, such that equal numbers stand for equal strings, and their names."""
    named = [text.names for text in texts if text.names is not None]
    if not named:
        return [text.numbers.astype(INT64) for text in texts], None
    if len(named) < len(texts):
        raise ColumnError(
            "it joins the text of a number with other strings. Look each up alone, or ask the "
            "owner to seal the numbers with --categorical and --publish"
        )
    names = strings(list(dict.fromkeys(name for own in named for name in own)))
    codes = np.arange(len(names), dtype=INT32)
    return [text.look_up(names, codes, 0) for text in texts], names
