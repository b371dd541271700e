"""A table that is sealed with a schema, for private statistics, and its DataFrame."""

import json

import numpy as np
import pandas as pd

ROWS = 4000
JOBS = ["nurse", "clerk", "welder", "pilot"]  # No row is a pilot.
RANGES = {"age": (0, 100), "pay": (0, 200), "kg": (30, 130)}


def field(name, type, required=False, bounds=None, **more):
    constraints = dict(zip(("minimum", "maximum"), bounds or (), strict=False))
    return {
        "name": name,
        "type": type,
        "constraints": {"required": required, **constraints},
        **more,
    }


FIELDS = [
    field("age", "integer", True, RANGES["age"]),
    field("pay", "number", bounds=RANGES["pay"]),
    field("kg", "number", bounds=RANGES["kg"]),
    field("job", "string", categories=JOBS),
    field("sick", "boolean", True),
    field("day", "date", bounds=("2020-01-01", "2022-01-01")),
    field("row", "integer", True),
]


def staff(rows=ROWS):
    """Some pay lies above its range, and some jobs are not among the declared ones."""
    random = np.random.default_rng(0)

    def gappy(values):
        return pd.Series(values).mask(random.random(rows) < 0.1)

    return pd.DataFrame(
        {
            "age": random.integers(18, 70, rows),
            "pay": gappy(random.lognormal(4, 0.7, rows)),
            "kg": gappy(random.uniform(30, 130, rows)),
            "job": gappy(random.choice([*JOBS[:3], "actor"], rows, p=[0.5, 0.3, 0.15, 0.05])),
            "sick": random.random(rows) < 0.3,
            "day": gappy(np.datetime64("2020-01-01") + random.integers(0, 731, rows)),
            "row": np.arange(rows),
        }
    )


def as_measured(frame):
    """What the figures are of: the values clipped to their ranges, and unseen names as gaps."""
    job = pd.Categorical(frame["job"].where(frame["job"].isin(JOBS)), JOBS)
    return frame.assign(pay=frame["pay"].clip(*RANGES["pay"]), job=job)


def seal_declared(owner, frame, fields=FIELDS):
    schema = owner.path().with_suffix(".json")
    schema.write_text(json.dumps({"fields": fields}))
    return owner.seal(frame, schema=schema)
