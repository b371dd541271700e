"""Writes stays.csv and stays.schema.json: the simulated table of docs/first-look.md.

python examples/hospital_stays.py
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

WARDS = ["cardiac", "general", "maternity", "surgical"]


def between(low: int, high: int) -> dict[str, Any]:
    return {"minimum": low, "maximum": high, "required": True}


SCHEMA = {
    "fields": [
        {"name": "age", "type": "integer", "constraints": between(0, 120)},
        {"name": "days", "type": "integer", "constraints": between(0, 365)},
        {"name": "ward", "type": "string", "categories": WARDS, "constraints": {"required": True}},
        {"name": "readmitted", "type": "boolean", "constraints": {"required": True}},
    ]
}


def simulate(rows: int, seed: int) -> pd.DataFrame:
    """One stay for each patient. Older patients, and those who stay long, come back more."""
    random = np.random.default_rng(seed)
    ward = random.choice(len(WARDS), rows, p=[0.2, 0.45, 0.1, 0.25])
    age = random.normal(np.take([70, 58, 31, 52], ward), np.take([10, 17, 5, 15], ward))
    age = age.clip(18, 100).astype(int)
    days = 1 + random.gamma(1.5, np.take([5, 3, 1.5, 4], ward)).astype(int)
    logit = 0.04 * (age - 55) + 0.2 * (days - 6) + np.take([-0.5, -1.2, -2, -1.8], ward)
    readmitted = random.logistic(size=rows) < logit
    return pd.DataFrame(
        {"age": age, "days": days, "ward": np.take(WARDS, ward), "readmitted": readmitted}
    )


def main() -> None:
    simulate(50_000, seed=0).to_csv("stays.csv", index=False)
    Path("stays.schema.json").write_text(json.dumps(SCHEMA, indent=2))


if __name__ == "__main__":
    main()
