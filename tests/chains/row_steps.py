"""The steps of a chain that filter, derive, order and split rows.

Where pandas's side is not plain pandas, a comment names the page that lists the difference.
"""

import operator

import numpy as np
import pandas as pd
from chains.chain import EXACT, Unsuited
from chains.sources import IDS, NAMES, START

import glovebox as gb
from glovebox.ops.categories import names_of
from glovebox.ops.masks import unmasked

FIELDS = "year", "quarter", "month", "day", "dayofyear", "weekday", "hour", "minute", "second"
_ORDERS = operator.lt, operator.le, operator.gt, operator.ge
_TIMES = [START + pd.Timedelta(days=61 * n) for n in (-90, -2, -1, 0, 1, 3, 90)]
_VALUES = {"id": IDS[15:45], "category": NAMES, "number": [-1, 0, 1, 2.5, 3, 4, 6], "time": _TIMES}


def _plain(column):
    """pandas compares no categoricals that have different names."""
    return column.astype("str") if isinstance(column.dtype, pd.CategoricalDtype) else column


def _compare(c):
    name = c.column("number", "time")
    how, value = c.pick(*_ORDERS, operator.ne), c.pick(*_VALUES[c.kinds[name]])
    c.note("compare", name, how, value)
    return lambda t: how(t[name], value)


def _name(c):
    name = c.column("category", "id")
    how, value = c.pick(operator.eq, operator.ne, operator.ne), c.pick(*_VALUES[c.kinds[name]])
    if name in ("ward", "unit"):  # docs/categories.md: these go by their text.
        how = c.pick(how, c.pick(*_ORDERS))
    # docs/categories.md: a name that is not among the published ones is an error.
    if c.kinds[name] == "category" and (public := names_of(unmasked(c.table[name])).public):
        value = c.pick(*filter(None, public))
    c.note("name", name, how, value)
    return lambda t: how(_plain(t[name]), value)


def _two_columns(c):
    first = c.column("category", "number", "time", "id")
    second, how = c.column(c.kinds[first]), c.pick(operator.eq, operator.ne)
    c.note("two columns", first, how, second)
    return lambda t: how(_plain(t[first]), _plain(t[second]))


def _isin(c):
    name = c.column(*_VALUES)
    values = c.dice.sample(choices := _VALUES[c.kinds[name]], len(choices) // 2)
    gaps = c.pick([], [pd.NaT if c.kinds[name] == "time" else np.nan])
    c.note("isin", name, values + gaps)
    return lambda t: t[name].isin(values + gaps)


def _isin_column(c):
    name = c.column("id", "category", "number")
    theirs = {"id": "who", "category": "ward", "number": "kg"}[c.kinds[name]]
    c.note("isin of a column", name)

    def condition(t):
        other = c.other_frame if isinstance(t, pd.DataFrame) else c.other
        return _plain(t[name]).isin(_plain(other[other["sick"]][theirs]))

    return condition


def _between(c):
    name, inclusive = c.column("number", "time"), c.pick("both", "neither", "left", "right")
    values = _VALUES[c.kinds[name]]
    ends = c.pick(*values[:3]), c.pick(*values[4:])
    c.note("between", name, ends, inclusive)
    return lambda t: t[name].between(*ends, inclusive=inclusive)


def _isna(c):
    name, how = c.column(*EXACT, "rounded"), c.pick("isna", "notna", "notna")
    c.note("isna", name, how)
    return lambda t: getattr(t[name], how)()


_CONDITIONS = _compare, _name, _two_columns, _isin, _isin_column, _between, _isna


def condition(c):
    first = c.pick(*_CONDITIONS)(c)
    if not (join := c.pick(None, operator.or_, operator.or_, operator.and_)):
        return first
    try:
        second = c.pick(*_CONDITIONS)(c)
    except Unsuited:
        return first
    return lambda t: join(first(t), ~second(t))


def filter_rows(c):
    keep, by_loc = condition(c), c.pick(True, False)
    c.note("filter")
    c.apply(lambda t: t.loc[keep] if by_loc else t[keep(t)])


def assign(c):
    if c.pick(True, False):
        c.assign("bool", condition(c))
        return c.note("assign", "the condition")
    a, b, how = c.column("number"), c.column("number", "bool"), c.pick(operator.add, operator.sub)
    c.note("assign", a, how, b)
    return c.assign("number", lambda t: how(t[a] * 2, t[b]))


def drop(c):
    if len(c.kinds) < 3:
        raise Unsuited
    name = c.pick(*c.kinds)
    c.note("drop", name)
    c.apply(lambda t: t.drop(columns=[name]), kinds={n: k for n, k in c.kinds.items() if n != name})


def rename(c):
    new = {c.pick(*c.kinds): c.new_name()}
    c.note("rename", new)
    c.apply(lambda t: t.rename(columns=new), kinds={new.get(n, n): k for n, k in c.kinds.items()})


def dropna(c):
    subset = c.columns(*EXACT, "rounded", "other", most=3)
    options = c.pick({}, {"how": "all"}, {"thresh": max(len(subset) - 1, 1)})
    c.note("dropna", subset, options)
    c.apply(lambda t: t.dropna(subset=subset, **options))


def fillna(c):
    values = {name: c.pick(*_VALUES[c.kinds[name]]) for name in c.columns(*_VALUES, most=3)}
    c.note("fillna", values)

    def theirs(frame):
        # docs/categories.md: the name may be new.
        named = [name for name in values if c.kinds[name] == "category"]
        wider = {
            name: frame[name].astype(united(frame[name].dtype, [values[name]])) for name in named
        }
        return frame.assign(**wider).fillna(values)

    c.apply(lambda t: t.fillna(values), theirs)


def united(dtype, names, ordered=False):
    """docs/categories.md: new names come last in an ordered column. Others go by their text."""
    names, ordered = list(dict.fromkeys([*dtype.categories, *names])), ordered or dtype.ordered
    return pd.CategoricalDtype(names if ordered else sorted(names), ordered)


def date_field(c):
    name, field = c.column("time"), c.pick(*FIELDS)
    c.note("dt", name, field)
    c.assign("number", lambda t: getattr(t[name].dt, field))


def _bins(c, count, ours, numbers):
    """`numbers` gives pandas's number of each row's bin."""
    labels = c.pick(False, [f"bin {count - n}" for n in range(count)])

    def theirs(frame):
        found = pd.Series(numbers(frame), frame.index, float)
        return (
            pd.Categorical.from_codes(found.fillna(-1).astype(int), labels, True)
            if labels
            else found
        )

    c.assign("category" if labels else "number", lambda t: ours(t, labels), theirs)


def cut(c):
    name, right = c.column("number", "time"), c.pick(True, False)
    bins = sorted(c.dice.sample(_VALUES[c.kinds[name]], 4))
    options = {"right": right, "include_lowest": right and c.pick(True, False)}
    if c.kinds[name] == "number" and c.pick(True, False):
        bins, options = 3, {"right": right}
    c.note("cut", name, bins, options)

    def numbers(frame):  # pandas refuses a column without values.
        return pd.cut(frame[name], bins, labels=False, **options) if frame[name].count() else np.nan

    _bins(c, 3, lambda t, labels: gb.cut(t[name], bins, labels=labels, **options), numbers)


def qcut(c):
    name, count = c.column("number"), c.pick(2, 4, 8)
    c.note("qcut", name, count)

    def numbers(frame):
        x = frame[name].astype(float)
        edges = x.quantile(np.linspace(0, 1, count + 1))
        if edges.is_unique:
            return pd.qcut(x, count, labels=False)
        # docs/tables.md: equal edges are no error, and the bin between them is empty.
        return np.where(x.isna(), np.nan, np.searchsorted(edges.iloc[1:], x))

    _bins(c, count, lambda t, labels: gb.qcut(t[name], count, labels=labels), numbers)


def sort_values(c):
    by = c.columns(*EXACT, most=3)
    options = {
        "ascending": [c.pick(True, False) for _ in by],
        "na_position": c.pick("first", "last"),
    }
    c.note("sort_values", by, options)
    # docs/tables.md: it is always stable.
    c.apply(
        lambda t: t.sort_values(by, **options),
        lambda t: t.sort_values(by, kind="stable", **options),
    )


def head(c):
    count = c.pick(7, 30, 140)
    c.note("head", count)
    c.apply(lambda t: t.head(count))


def drop_duplicates(c):
    subset, keep = c.columns(*EXACT, most=3), c.pick("first", "last", False)
    c.note("drop_duplicates", subset, keep)
    c.apply(lambda t: t.drop_duplicates(subset, keep=keep))


def _split(c, how):
    """pandas has no split. The parts must be as docs/tables.md says, and it goes on with one."""
    if len(c.table) < 4:
        raise Unsuited
    by = c.columns(*EXACT, most=2)
    share, seed, side = c.pick(0.5, 0.75), c.dice.randrange(99), c.pick(0, 0, 1)
    c.note(f"split by {how}", by, share, seed, side)
    numbered = c.table.assign(place=np.arange(len(c.table)))
    parts = numbered.split(share, seed, **{} if how == "chance" else {how: by})
    places, *own = (c.opened(t)["place"] for t in (numbered, *parts))

    def theirs(frame):
        assert sorted([*own[0], *own[1]]) == sorted(places)
        frame, first = frame.set_axis(places), places.isin(own[0]).set_axis(places)
        groups = first.groupby([frame[name] for name in by], dropna=False, observed=True)
        if how == "chance":
            assert len(parts[0]) == round(share * len(numbered))
        elif how == "stratify":
            assert abs(first.sum() - share * len(first)) <= 1
            assert ((groups.sum() - share * groups.size()).abs() <= 1).all()
        elif len(frame):
            assert (groups.nunique() == 1).all()
            assert abs(first.sum() - share * len(first)) <= groups.size().max()
            assert first.nunique() == min(2, groups.ngroups)
        return frame.loc[own[side]]

    c.apply(lambda _: parts[side].drop(columns="place"), theirs)


def split(c):
    _split(c, "chance")


def stratified_split(c):
    _split(c, "stratify")


def grouped_split(c):
    _split(c, "groups")
