"""The owner's commands, with all that Windows lacks taken away. The enclave runs on Linux."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scorers import export

import glovebox as gb

SCRIPT = Path(__file__).with_name("as_on_windows.py")
TABLE = "town,age,seen\r\n" + "Köln,34,2024-01-31\r\nŁódź,41,2024-02-29\r\n" * 15


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The encoding of files and of redirected output is not UTF-8 there either.
    for name, value in {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)

    def run(command, status=0):
        arguments = [sys.executable, "-P", SCRIPT, *command.split()]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def test_an_owner_goes_from_a_key_to_an_opened_result(run, served, remote):
    Path("people.csv").write_bytes(TABLE.encode())
    assert "schema" in run("--help")
    run("keygen -o owner.key")
    run("schema people.csv -o people.json")
    assert "30 rows" in run("seal people.csv --schema people.json --key owner.key -o people.sealed")
    assert "town" in run("inspect people.sealed")
    where = f"--enclave {served.address} --trust-key {served.fingerprint}"
    said = run(f"grant people.sealed --key owner.key {where} --reveal-bytes 8 -o people.grant")
    assert "locked with msvcrt" in said

    table = remote.load("people.sealed", grant="people.grant")
    values = {"town": table["town"], "next": table["age"] + 1, "seen": table["seen"]}
    remote.export(values, "result.sealed")
    run("open result.sealed --key owner.key -o result.csv")
    lines = Path("result.csv").read_text("utf-8-sig").splitlines()
    assert lines[:3] == ["town,next,seen", "Köln,35.0,2024-01-31", "Łódź,42.0,2024-02-29"]

    export(remote, table.features(["age", "town"]), "scorer.sealed", lambda x: x @ np.arange(4.0))
    run("score scorer.sealed people.csv --schema people.json --id town --key owner.key -o new.csv")
    lines = Path("new.csv").read_text("utf-8-sig").splitlines()
    assert lines[:3] == ["town,score", "Köln,1.0", "Łódź,2.0"]
    assert not list(Path().glob(".*.part"))


def test_a_table_too_large_to_open_in_memory_opens(run):
    gb.owner.keygen("owner.key")
    gb.owner.seal({"x": (values := np.arange(9_000_000))}, "owner.key", "large.sealed")
    run("open large.sealed --key owner.key -o large.npz")
    np.testing.assert_array_equal(np.load("large.npz")["x"], values)


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_server_says_where_it_can_run(run, command):
    assert "does not run on Windows" in run(f"{command} --listen 127.0.0.1:0", status=1)
