"""The Adult census table, by Barry Becker and Ronny Kohavi, under a declared schema."""

from pathlib import Path

import pandas as pd
from grants import grant

import glovebox as gb
from glovebox.frame.table import Table

COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours", "country", "income"),
]
# They hold every value, so that no error comes from clipping.
RANGES = {
    "age": (17, 90),
    "fnlwgt": (0, 1_500_000),
    "education_num": (1, 16),
    "capital_gain": (0, 100_000),
    "capital_loss": (0, 5_000),
    "hours": (1, 99),
}
CATEGORICAL = [name for name in COLUMNS if name not in RANGES]


def read(path: str) -> pd.DataFrame:
    """A question mark stays a category. The lists of categories are published with the table."""
    rows = pd.read_csv(path, names=COLUMNS, skipinitialspace=True)
    return rows.astype(dict.fromkeys(CATEGORICAL, "category"))


def load(box: gb.Enclave, rows: pd.DataFrame, folder: Path) -> Table:
    """Sealed with every column required, under a grant that pays for many calls."""
    fields = []
    for name in rows:
        field = {"name": name, "constraints": {"required": True}}
        if name in RANGES:
            field["constraints"] |= dict(zip(("minimum", "maximum"), RANGES[name], strict=True))
            fields.append(field | {"type": "integer"})
        else:
            fields.append(field | {"type": "string", "categories": list(rows[name].cat.categories)})
    key, sealed = folder / "key", folder / "adult.sealed"
    gb.owner.keygen(key)
    gb.owner.seal(rows, key, sealed, schema={"fields": fields})
    return box.load(sealed, grant=grant(box, sealed, key, epsilon=1e6, delta=0.5))
