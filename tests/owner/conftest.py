import pytest

from glovebox import owner
from glovebox.sealed.owner_key import OwnerKey


@pytest.fixture
def read(tmp_path):
    """Seal a file with these contents, and open it again."""
    (tmp_path / "key").write_bytes(OwnerKey.generate().encode())

    def read(contents, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        read.notes = " ".join(owner.seal(path, tmp_path / "key", tmp_path / "out", **options).notes)
        return owner.open(tmp_path / "out", tmp_path / "key")

    return read
