import os

import pytest

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed import OwnerKey, parse_owner_key
from glovebox.sealed.files import atomic_write


def write(path, data=b"new", **options):
    with atomic_write(path, **options) as stream:
        stream.write(data)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(TypeError):
        write(path, "not bytes")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out"], b"old")


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    with atomic_write(tmp_path / "out", private=True) as stream:
        assert os.fstat(stream.fileno()).st_mode & 0o777 == 0o600
        assert not (tmp_path / "out").exists()
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("hard_links", [True, False])
def test_no_overwrite_holds_against_a_file_that_appears_meanwhile(
    tmp_path, monkeypatch, hard_links
):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    path = tmp_path / "out"
    with pytest.raises(FileExistsError), atomic_write(path, overwrite=False):
        write(path, b"first", overwrite=False)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out"], b"first")


def test_a_key_is_never_replaced_even_through_a_link(tmp_path):
    key = OwnerKey.generate().encode()
    (tmp_path / "key").write_bytes(key)
    (tmp_path / "link").symlink_to("key")
    for name in ("key", "link"):
        with pytest.raises(FileExistsError, match="key"):
            write(tmp_path / name)
    assert (tmp_path / "key").read_bytes() == key


def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(FileExistsError, match="regular"):
            write(path)


def test_errors_name_the_output_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        write(tmp_path / "no" / "out")
    assert caught.value.filename == str(tmp_path / "no" / "out")


def test_key_files():
    key = OwnerKey.generate()
    assert parse_owner_key(key.encode().replace(b"\n", b"\r\n")) == key
    for bad in (b"", b"a,b\n1,2\n", key.encode()[:-2], key.encode() * 2):
        with pytest.raises(IntegrityError) as caught:
            parse_owner_key(bad)
        assert key.secret.hex()[:8] not in str(caught.value)
    with pytest.raises(UnsupportedError):
        parse_owner_key(key.encode().replace(b"/1 ", b"/2 "))
