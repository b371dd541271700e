"""Grants for an embedded enclave. A table that is loaded with its key is open, and so faster."""

from pathlib import Path
from typing import Any

import glovebox as gb


def grant(box: gb.Enclave, sealed: Path, key: Path, **policy: Any) -> Path:
    """A new grant's file. Without a `policy`, it is the default grant."""
    child, path = box._child, sealed.with_suffix(".grant")
    where = {"enclave": child.address, "trust_key": child.fingerprint, "token": child.token}
    gb.owner.grant(sealed, key, path, **where, **policy)
    return path
