"""Making the owner's key."""

from glovebox.sealed.files import StrPath, atomic_write
from glovebox.sealed.owner_key import OwnerKey


def keygen(path: StrPath) -> None:
    """Write a new key, readable by its owner alone. Raises FileExistsError if `path` exists."""
    with atomic_write(path, private=True, overwrite=False) as stream:
        stream.write(OwnerKey.generate().encode())
