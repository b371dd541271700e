"""The steps of a chain that summarise a table, or combine it with another.

Where pandas's side is not plain pandas, a comment names the page that lists the difference.
"""

import pandas as pd
from chains.chain import EXACT, Unsuited
from chains.row_steps import condition, united
from chains.sources import KINDS

import glovebox as gb

_NUMBERS = "number", "bool", "rounded"
# The kinds of column that each statistic is asked of.
STATISTICS = {
    **dict.fromkeys(["size", "count", "min", "max", "first", "last"], (*EXACT, "rounded")),
    **dict.fromkeys(["mean", "std", "median"], (*_NUMBERS, "time")),
    **{"sum": _NUMBERS, "var": _NUMBERS, "nunique": EXACT},
}


def _kind_of(statistic, kind):
    if statistic in ("size", "count", "nunique"):
        return "number"
    if statistic in ("min", "max", "first", "last"):
        return kind
    if kind == "time":
        return "other"
    return "number" if statistic in ("sum", "median") and kind != "rounded" else "rounded"


def _grouped(c, frame, keys, summarise, observed=None, **options):
    """docs/groups.md: categories and booleans keep their empty groups, but for missing keys."""
    every = not observed and all(c.kinds[key] in ("category", "bool") for key in keys)
    flags = [key for key in keys if c.kinds[key] == "bool"]
    by = [
        frame[key].astype(pd.CategoricalDtype([False, True])) if key in flags else frame[key]
        for key in keys
    ]
    # docs/groups.md: `min` and `max` take any categories.
    unordered = [n for n in c.having("category") if not frame[n].cat.ordered]
    ordered = frame.assign(**{name: frame[name].cat.as_ordered() for name in unordered})
    groups = ordered.groupby(by, observed=not every, **options)
    found = summarise(groups)
    missing = found.index.to_frame().isna().any(axis=1).to_numpy()
    found = found[~missing | (groups.size().to_numpy() > 0)].reset_index()
    for name in found.select_dtypes("category"):
        if any(found[name].dtype == ordered[source].dtype for source in unordered):
            found[name] = found[name].cat.as_unordered()
    return found.astype(dict.fromkeys(flags, bool))


def _group(c, first_kinds, label):
    keys = list(
        dict.fromkeys(
            [
                c.column(*first_kinds),
                *c.columns(*EXACT if "id" in first_kinds else first_kinds)[: c.pick(0, 1)],
            ]
        )
    )
    options = {"dropna": c.pick(True, False), "observed": c.pick(None, None, True)}
    if options["observed"] or "id" in first_kinds:
        options["sort"] = c.pick(True, True, False)
    suited = [how for how, kinds in STATISTICS.items() if c.having(*kinds)]
    wanted = {c.new_name(): (c.column(*STATISTICS[how]), how) for how in c.dice.sample(suited, 6)}
    kinds = {key: c.kinds[key] for key in keys}
    kinds |= {new: _kind_of(how, c.kinds[name]) for new, (name, how) in wanted.items()}
    for name, how in wanted.values():
        c.note(f"{how} by {label}", name, keys, options)
    _summarise(c, keys, lambda groups: groups.agg(**wanted), options, kinds)


def _summarise(c, keys, summarise, options, kinds):
    found = None if c.frame is None else _grouped(c, c.frame, keys, summarise, **options)
    c.apply(lambda t: summarise(t.groupby(keys, **options)).reset_index(), lambda _: found, kinds)


def group_by_categories(c):
    _group(c, ["category", "bool"], "categories")


def group_by_ids(c):
    _group(c, ["id"] if c.having("id") and c.pick(1, 1, 0) else ["id", "number", "time"], "ids")


def group_quantile(c):
    key, name = c.column(*EXACT), c.column("number")
    if key == name:
        raise Unsuited
    q, how = c.pick(0, 0.25, 0.875, 1), c.pick("linear", "lower", "higher", "midpoint")
    c.note("quantile by group", key, name, q, how)
    kinds = {key: c.kinds[key], name: "number"}
    if c.frame is not None:  # Or pandas casts the NaN of an empty group to a whole number.
        c.frame[name] = c.frame[name].astype(float)
    _summarise(c, [key], lambda groups: groups[[name]].quantile(q, how), {}, kinds)


def value_counts(c):
    keys, new = c.columns(*EXACT, most=2), c.new_name()
    dropna, normalize, ascending = (c.pick(True, False) for _ in range(3))
    c.note("value_counts", keys, dropna, normalize, ascending)
    kinds = {key: c.kinds[key] for key in keys} | {new: "rounded" if normalize else "number"}
    found = None
    if c.frame is not None:
        # docs/groups.md: empty groups stay, and equal counts are in the order of their values.
        found = _grouped(
            c, c.frame, keys, lambda groups: groups.size().to_frame(new), dropna=dropna
        )
        found = found.sort_values(new, ascending=ascending, kind="stable")
        found[new] = found[new] / found[new].sum() if normalize else found[new]

    def ours(table):
        counts = table.value_counts(keys, normalize, ascending=ascending, dropna=dropna)
        return counts.reset_index().rename(columns={"proportion" if normalize else "count": new})

    c.apply(ours, lambda _: found, kinds)


def _of_numbers(c, operation, summarise, *kinds):
    names, label = c.columns(*kinds, most=3), c.new_name()
    c.note(operation, names)
    c.apply(
        lambda t: summarise(t.loc[:, names]).reset_index().rename(columns={"index": label}),
        kinds={label: "other"} | dict.fromkeys(names, "rounded"),
    )


def describe(c):
    percentiles = c.pick(None, [0.1, 0.5, 0.99])
    _of_numbers(c, "describe", lambda t: t.describe(percentiles), "number", "rounded")


def corr(c):
    _of_numbers(c, "corr", lambda t: t.corr(), "number", "bool")


def quantile(c):
    q, how = (
        [0, c.dice.random(), 0.5, 1],
        c.pick("linear", "lower", "higher", "nearest", "midpoint"),
    )
    _of_numbers(c, "quantile", lambda t: t.quantile(q, interpolation=how), "number", "rounded")


def _merge(c, how):
    lefts = c.columns(*EXACT, most=c.pick(1, 2, 3))
    if c.having("id") and c.pick(True, False):
        lefts = list(dict.fromkeys([c.column("id"), *lefts[1:]]))
    rights = [
        c.pick(*(n for n, kind in KINDS.items() if kind == c.kinds[key] and n != "seen"))
        for key in lefts
    ]
    keys = dict(zip(rights, lefts, strict=True))
    new = {name: c.new_name() for name in c.dice.sample([n for n in KINDS if n not in keys], 3)}
    on, least = list(keys.values()), c.pick(None, 1)
    c.note(f"{how} merge on {'one key' if len(on) == 1 else 'several keys'}", keys, new, least)

    def right(other):
        other = other if least is None else other[other["age"] > least]
        return other.loc[:, [*keys, *new]].rename(columns=keys | new)

    def theirs(frame):
        # docs/joins.md: a missing key matches nothing, and the first row with each key is taken.
        unique = right(c.other_frame).dropna(subset=on).drop_duplicates(on)
        named = {key: frame[key].dtype for key in on if c.kinds[key] == "category"}
        texts = dict.fromkeys(named, "str")
        floats = {key: float for key in on if c.kinds[key] == "number"}
        return (
            frame.astype(texts | floats).merge(unique.astype(texts | floats), how, on).astype(named)
        )

    kinds = c.kinds | {name: KINDS[old] for old, name in new.items()}
    c.apply(lambda t: t.merge(right(c.other), how, on), theirs, kinds)


def inner_merge(c):
    _merge(c, "inner")


def left_merge(c):
    _merge(c, "left")


def concat(c):
    """With some of its own rows, or with the other table, whose columns may not be the same."""
    if c.pick(True, False):
        keep = condition(c)
        c.note("concat", "the rows that pass")
        return c.apply(lambda t: gb.concat([t[keep(t)], t]), lambda t: pd.concat([t[keep(t)], t]))
    names = [
        name
        for name in c.dice.sample(list(KINDS), 6)
        if c.kinds.get(name, KINDS[name]) == KINDS[name]
    ]
    c.note("concat", names)

    def theirs(frame):
        other = c.other_frame[names]
        both = {
            n: united(frame[n].dtype, other[n].cat.categories)
            for n in names
            if n in frame and KINDS[n] == "category"
        }
        dtypes = {**other.dtypes, **frame.dtypes, **both}
        joined = pd.concat([frame.astype(both), other.astype(both)])
        return joined.astype({n: dtype for n, dtype in dtypes.items() if dtype == "category"})

    kinds = c.kinds | {name: KINDS[name] for name in names}
    return c.apply(lambda t: gb.concat([t, c.other.loc[:, names]]), theirs, kinds)
