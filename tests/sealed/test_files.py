import errno
import os
import signal
import subprocess

import psutil
import pytest

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.files import atomic_write
from glovebox.sealed.owner_key import OwnerKey, parse_owner_key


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
    def refuse(*_, **__):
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


@pytest.fixture(params=["unnamed files", "named files only", "no hard links", "no shell"])
def system(request, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)
    elif request.param != "unnamed files":
        # A kernel without O_TMPFILE sees only this part of the flag, and refuses.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)
    if request.param == "no shell":
        monkeypatch.setattr(subprocess, "Popen", refuse)


@pytest.mark.usefixtures("system")
@pytest.mark.parametrize("private", [True, False])
def test_every_system_gets_the_whole_file_and_keeps_nothing_else(tmp_path, private):
    (usual := tmp_path / "usual").touch()
    mode = 0o600 if private else usual.stat().st_mode & 0o777
    usual.unlink()
    path, handler, me = tmp_path / "out", signal.getsignal(signal.SIGTERM), psutil.Process()
    descriptors, children = me.num_fds(), me.children()
    for data in (b"first" * 100_000, b"second"):
        write(path, data, private=private)
        with pytest.raises(TypeError):
            write(path, "not bytes", private=private)
        assert (os.listdir(tmp_path), path.read_bytes()) == (["out"], data)
        assert path.stat().st_mode & 0o777 == mode
    assert signal.getsignal(signal.SIGTERM) == handler
    assert me.num_fds() <= descriptors
    assert set(me.children()) <= set(children)


@pytest.mark.usefixtures("system")
def test_an_error_that_names_another_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, atomic_write(tmp_path / "out"):
        (tmp_path / "other").read_bytes()
    assert caught.value.filename == str(tmp_path / "other")
