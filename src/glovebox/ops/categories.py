"""Category columns by name, whether or not the host knows the names.

A row holds the code of a name, UNSEEN for a name that the table given to `--like` lacks, or NO_CODE
for a gap in a column that has no missing category.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant, node_of, with_gradient
from glovebox.core.types import INT32, INT64, require
from glovebox.ops.meaning import Meaning, with_meaning
from glovebox.ops.names import CategorySet, PublicNames, counting, union
from glovebox.ops.origins import Origin, with_origin
from glovebox.ops.select import where
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.order import Argsort
from glovebox.sealed.description import NO_CODE
from glovebox.sealed.table import UNSEEN

# Up to so many names are compared one by one. More are looked up in a table.
_FEW_NAMES = 8
# The key of an unseen name, which no text is known to hash to.
_UNSEEN_KEY = np.array([0, 1], INT64)


def names_of(column: Secret) -> CategorySet:
    names: CategorySet = node_of(column).meaning.names
    return names


def count_of(column: Secret) -> int:
    return names_of(column).count


def plain_names(column: Secret) -> tuple[str, ...] | None:
    """The name of each code, if the names are public or their grants are open."""
    return names_of(column).plain()


def codes_in(column: Secret) -> Secret:
    """The codes as plain numbers, with NO_CODE where a lookup was out of range."""
    codes, found = with_meaning(with_gradient(column, None), None), node_of(column).meaning.found
    return codes if found is None else where(Secret(found), codes, NO_CODE)


def as_category(codes: Secret, names: CategorySet) -> Secret:
    origin = Origin(names.encoding.column, True, names.public)
    column = with_origin(codes.astype(INT32), origin, names.count)
    return with_meaning(column, Meaning("category", (names.encoding,), names))


def from_names(codes: Secret, names: Sequence[str], column: str = "") -> Secret:
    """A category column with names that the host makes. A gap is NO_CODE, or the code of ""."""
    require(0 < len(set(names)) == len(names), "categories need distinct names, and at least one")
    return as_category(codes, PublicNames.of(names, column))


def is_missing(column: Secret) -> Secret:
    codes = codes_in(column)
    missing: Secret = (codes == NO_CODE) | (codes == names_of(column).missing)
    return missing


def is_unseen(column: Secret) -> Secret:
    unseen: Secret = codes_in(column) == UNSEEN
    return unseen


def has_name(column: Secret) -> Secret:
    """Whether a row is neither missing nor unseen."""
    codes = codes_in(column)
    named: Secret = (codes >= 0) & (codes != names_of(column).missing)
    return named


def missing_code(column: Secret) -> Secret:
    """A gap in this column, as a scalar with its meaning."""
    names = names_of(column)
    return as_category(where(names.missing >= 0, names.missing, NO_CODE), names)


def as_name(value: Any) -> str:
    """The category name that a plain value was sealed as. That of a gap is empty."""
    if isinstance(value, str):
        return str(value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    require(isinstance(value, Real | np.bool_), f"a category's name is text, not {value!r}")
    if value != value:
        return ""
    is_whole = isinstance(value, float | np.floating) and value.is_integer()
    return str(int(value) if is_whole else value)


def is_among(column: Secret, values: Iterable[Any]) -> Secret:
    """Whether each row has one of these names. None or NaN among them stands for a gap."""
    wanted, names = dict.fromkeys(map(as_name, values)), names_of(column)
    codes, texts = codes_in(column), [name for name in wanted if name]
    found: list[Secret] = [is_missing(column) if "" in wanted else codes < NO_CODE]
    if len(texts) > _FEW_NAMES:
        zeros, ones = (
            constant(np.full(n, x, INT32)) for n, x in ((names.count, 0), (len(texts), 1))
        )
        found.append(gather(scatter_add(zeros, names.codes_of(texts), ones), codes) > 0)
    elif texts:
        found += [codes == code for code in names.codes_of(texts)]
    return reduce(lambda a, b: a | b, found)


def name_key(column: Secret) -> Secret:
    """int64 [..., 2]: the hash that an id of the same text has, which is zeros for a gap.

    All unseen names share one key, so a join must let them match nothing.
    """
    codes = codes_in(column)
    return where(
        (codes == UNSEEN)[..., None], _UNSEEN_KEY, gather(names_of(column).hashes(), codes)
    )


def order_key(column: Secret) -> Secret:
    """int32 that sorts as the names do. Unseen names come after all others, and gaps last."""
    names, codes = names_of(column), codes_in(column)
    ranks = codes if (table := names.ranks()) is None else gather(table, codes)
    return where(is_missing(column), names.count + 1, where(codes == UNSEEN, names.count, ranks))


def all_categories(column: Secret) -> tuple[Secret, Secret | None]:
    """Each of the column's codes in sort order, and a mask of those in use, or None for all."""
    names = names_of(column)
    codes = Argsort(0)(order_key(as_category(counting(names.count), names)))
    in_use = names.in_use()
    return as_category(codes, names), None if in_use is None else gather(in_use, codes)


def unified(columns: Sequence[Secret]) -> list[Secret]:
    """The columns in one numbering, in which one name has one code, and so have all gaps."""
    names, tables = union([names_of(column) for column in columns])
    if len({id(names_of(column)) for column in columns}) == 1:
        return list(columns)
    gap = where(names.missing >= 0, names.missing, NO_CODE)

    def renumbered(codes: Secret, table: Secret | None) -> Secret:
        new = codes if table is None else where(codes < 0, codes, gather(table, codes))
        return as_category(where(codes == NO_CODE, gap, new), names)

    return list(map(renumbered, map(codes_in, columns), tables))


def with_name(column: Secret, value: Any) -> list[Secret]:
    """The column, and a scalar that holds this name, in one numbering."""
    name, encoding = as_name(value), names_of(column).encoding
    return unified([column, from_names(constant(0), [name], encoding.column)])


def filled(column: Secret, value: Any) -> Secret:
    """The column with this name in place of its gaps. It need not be among the column's names."""
    renumbered, name = with_name(column, value)
    return where(is_missing(column), name, renumbered)
