import copy
import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from whole_files import seal_checkpoint

from glovebox.cli.main import main
from glovebox.client import connection
from glovebox.errors import AttestationError
from glovebox.sealed import files
from glovebox.sealed.files import read_owner_key
from glovebox.sealed.grant import Policy, open_grant
from glovebox.wire.handshake import EnclaveWelcome

TABLE = "age,job\n34,baker\n41,smith\n29,baker\n"
GRANT = "grant t.sealed --enclave 127.0.0.1:1 -o t.grant"
MEASUREMENT = "ab" * 48


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command beside a key and a sealed table. Returns its output, or its one-line error."""

    def run(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        assert err.count("\n") == status or status == 2
        return err if status else out

    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text(TABLE)
    run("keygen -o owner.key")
    run("seal t.csv --key owner.key -o t.sealed")
    return run


@pytest.fixture
def enclave_key(monkeypatch):
    key = X25519PrivateKey.generate()

    def welcome(address, trust_key, measurement=None, **trust):
        assert address == "127.0.0.1:1"
        if trust_key != "right" and measurement != MEASUREMENT:
            raise AttestationError("The enclave has another key.")
        return EnclaveWelcome(key.public_key().public_bytes_raw(), constant_time=True)

    monkeypatch.setattr(connection, "welcome", welcome)
    return key


def test_a_step_that_is_run_twice_says_what_that_means(run):
    assert "needs a new grant" in run("seal t.csv --key owner.key -o t.sealed")
    assert "needs a new grant" not in run("seal t.csv --key owner.key -o other.sealed")
    assert "One key serves for all your tables" in run("keygen -o owner.key", status=1)


def test_seal_prints_the_schema_and_open_gives_the_table_back(run):
    out = run("seal t.csv --key owner.key -o t.sealed")
    assert "3 rows and 2 columns" in out
    assert out.endswith("  age  int64\n  job  2 categories\n")
    run("open t.sealed --key owner.key -o back.csv")
    assert Path("back.csv").read_text() == TABLE
    assert Path("owner.key").stat().st_mode & 0o777 == 0o600


def test_every_reading_flag_reaches_the_reader(run):
    Path("odd.txt").write_bytes(
        "title\né:1,500:01/02/1970:07:1\nx:nil:01/02/1970:08:2\n".encode("cp1252")
    )
    run(
        "seal odd.txt --key owner.key -o odd.sealed --separator : --encoding cp1252 --skip-rows 1 "
        "--no-header --decimal , --date-order mdy --missing nil --numeric column_4 "
        "--categorical column_5"
    )
    assert "column_5  text" in run("open odd.sealed --key owner.key -o odd.csv")
    assert Path("odd.csv").read_text("utf-8").splitlines()[1:] == [
        "é,1.5,1970-01-02,7,1",
        "x,,1970-01-02,8,2",
    ]


def test_inspect_shows_only_what_is_public(run):
    facts = json.loads(run("inspect t.sealed --json"))
    assert (facts["kind"], facts["rows"], facts["columns"][1]["categories"]) == ("table", 3, 2)
    assert "baker" not in run("inspect t.sealed") + json.dumps(facts)
    run("seal t.csv --key owner.key -o open.sealed --like t.sealed --publish-categories")
    assert "baker, smith" in run("inspect open.sealed")
    assert json.loads(run("inspect owner.key --json")) == {"kind": "key"}


def test_names_cannot_drive_the_terminal(run):
    Path("t.csv").write_text(TABLE.replace("job", "\x1b[2Jjob"))
    out = run("seal t.csv --key owner.key -o t.sealed") + run("inspect t.sealed")
    assert "\x1b" not in out
    assert out.count("\\x1b[2Jjob") == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("keygen -o owner.key", "never overwritten"),
        ("keygen -o t.csv", "already exists"),
        ("seal t.csv --key owner.key -o ./t.csv", "also an input"),
        ("seal t.csv --key owner.key -o owner.key", "also an input"),
        ("seal t.csv --key owner.key -o other.key", "never overwritten"),
        ("seal t.csv --key owner.key --like t.sealed -o t.sealed", "also an input"),
        ("seal no.csv --key owner.key -o x", "no.csv: No such file or directory. Check the path."),
        ("seal t.csv --key owner.key -o no/x", "no/x: No such file"),
        ("seal . --key owner.key -o x", "not a regular file"),
        ("seal t.sealed --key owner.key -o x", "already sealed"),
        ("seal owner.key --key owner.key -o x --header", "is a key"),
        ("seal t.csv --key t.csv -o x", "t.csv: This is not an owner key"),
        ("open t.sealed --key other.key -o x.csv", "another key"),
        ("open t.sealed --key owner.key -o t.sealed", "also an input"),
        ("open t.csv --key owner.key -o x.csv", "not a sealed file"),
        ("inspect t.csv", "not a sealed file"),
        (f"{GRANT} --key other.key --trust-key wrong", "does not open this table"),
        (f"{GRANT} --key owner.key --trust-key wrong", "The enclave has another key"),
        (f"{GRANT} --key owner.key --trust-key wrong --reveal-bytes 8", "another key"),
        (f"{GRANT} --key owner.key --trust-key right --reveal-bytes -1", "from 0 to"),
        (f"{GRANT} --key owner.key --trust-key right -o owner.key.ledger", "ledger"),
        (f"{GRANT} --key owner.key --trust-key right --reveal-bytes 8 -o no/x", "No such file"),
        (f"{GRANT} --key owner.key --trust-key right --epsilon 1", "go together"),
        (
            f"{GRANT} --key owner.key --trust-key right --epsilon 1 --delta 1e-5 --reveal-bytes 8",
            "--void-guarantee",
        ),
        ("seal t.csv --key owner.key -o x --sheet one", "is for xlsx"),
    ],
)
@pytest.mark.usefixtures("enclave_key")
def test_a_failure_is_one_line_and_changes_no_file(run, tmp_path, command, message):
    run("keygen -o other.key")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run(command, status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("flag", "policy", "words"),
    [
        ("", Policy(), "only sealed to you"),
        ("--open", Policy(open=True), "every row"),
        ("--reveal-bytes 4", Policy(reveal_bytes=4), "part of one row, which takes 12"),
        ("--reveal-bytes 25", Policy(reveal_bytes=25), "about 2 of its 3 rows"),
        ("--epsilon 1 --delta 1e-5", Policy(epsilon=1, delta=1e-5), "one row, not one person"),
        (
            "--epsilon 1 --delta 1e-5 --reveal-bytes 4 --void-guarantee",
            Policy(reveal_bytes=4, epsilon=1, delta=1e-5),
            "no privacy guarantee",
        ),
        ("--reveal-bytes 36", Policy(reveal_bytes=36), "the whole table"),
    ],
)
def test_grant(run, enclave_key, flag, policy, words):
    assert words in run(f"{GRANT} --key owner.key --trust-key right {flag}")
    grant = open_grant(Path("t.grant").read_bytes(), enclave_key)
    table_id = bytes.fromhex(json.loads(run("inspect t.sealed --json"))["tables"][0])
    assert grant.table == read_owner_key("owner.key").table_key(table_id)
    assert grant.policy == policy
    assert Path("t.grant").stat().st_mode & 0o777 == 0o600
    assert "A grant" in run("inspect t.grant")


@pytest.mark.usefixtures("enclave_key")
def test_a_second_budget_needs_again(run):
    command = f"{GRANT} --key owner.key --trust-key right --reveal-bytes"
    assert "may be raw data" in run(f"{command} 12")
    assert "12 bytes so far" in run(f"{command} 8", status=1)
    assert "makes 20 bytes in all" in run(f"{command} 8 --again")
    assert "not allowed with" in run(f"{command} 8 --open", status=2)
    assert "A ledger" in run("inspect owner.key.ledger")
    assert "never overwritten" in run("seal t.csv --key owner.key -o owner.key.ledger", status=1)


@pytest.mark.usefixtures("enclave_key")
def test_grant_says_what_each_kind_of_trust_covers(run):
    assert "key alone" in run(f"{GRANT} --key owner.key --trust-key right")
    out = run(f"{GRANT} --key owner.key --measurement {MEASUREMENT}")
    assert "launch image" in out
    assert "key alone" not in out


def test_a_checkpoint_can_be_inspected_and_opened(run):
    table = read_owner_key("owner.key").new_table_key()
    pieces = seal_checkpoint({"w": np.ones(1), "step": np.array(3)}, {"w": [table], "step": []})
    Path("net.sealed").write_bytes(b"".join(pieces))
    assert "A sealed checkpoint of format 1, with 2 arrays" in run("inspect net.sealed")
    arrays = json.loads(run("inspect net.sealed --json"))["arrays"]
    assert [array["tables"] for array in arrays] == [[table.id.hex()], []]
    run("open net.sealed --key owner.key -o net.csv")
    assert Path("net.csv").read_text() == "w,step\n1.0,3\n"


def test_seal_shows_progress_on_a_terminal_and_erases_it(run, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["seal", "t.csv", "--key", "owner.key", "-o", "t.sealed"]) == 0
    *steps, blank, rest = capsys.readouterr().err.split("\r")[1:]
    assert [step.strip() for step in steps] == [
        "Checking the cells: 3 rows",
        "Sealing: 100% of 3 rows",
    ]
    assert (blank, rest) == (" " * max(map(len, steps)), "")


class Failing(io.BufferedWriter):
    """A file that takes `room` bytes, and then raises `fault`."""

    def write(self, data):
        size = memoryview(data).nbytes
        if size > self.room:
            raise self.fault
        self.room -= size
        return super().write(data)


def fail_writing(monkeypatch, name, fault, moment):
    """Make the draft of one file fail: after a few bytes, or when it is synced to the disk."""
    drafts = []

    def opening(path, mode, **options):
        if mode != "xb" or not path.name.startswith(f".{name}."):
            return open(path, mode, **options)
        drafts.append(stream := Failing(io.FileIO(path, mode, **options)))
        stream.room, stream.fault = 8 if moment == "write" else 1 << 30, fault
        return stream

    def fsync(descriptor):
        if any(not draft.closed and draft.fileno() == descriptor for draft in drafts):
            raise fault

    monkeypatch.setattr(files, "open", opening, raising=False)
    monkeypatch.setattr(os, "fsync", fsync)


BUDGET = f"{GRANT} --key owner.key --trust-key right --reveal-bytes 8 --again"
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("moment", ["write", "sync"])
@pytest.mark.parametrize("fault", [FULL_DISK, KeyboardInterrupt()], ids=["full disk", "Ctrl-C"])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("seal t.csv --key owner.key -o t.sealed", "t.sealed"),
        (f"{GRANT} --key owner.key --trust-key right", "t.grant"),
        (BUDGET, "owner.key.ledger"),
        *(
            (f"open t.sealed --key owner.key -o {name}", name)
            for name in ("out.csv", "out.parquet", "out.npz")
        ),
    ],
)
@pytest.mark.usefixtures("enclave_key")
def test_a_write_that_fails_leaves_earlier_files_whole(
    run, tmp_path, monkeypatch, capsys, command, name, fault, moment
):
    run(command)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    fail_writing(monkeypatch, name, copy.copy(fault), moment)
    status, err = main(command.split()), capsys.readouterr().err
    if fault is FULL_DISK:
        assert (status, err.count("\n")) == (1, 1)
        assert f"{name}: No space left on device. Free some space" in err
    else:
        assert (status, err) == (130, "glovebox: Interrupted.\n")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.usefixtures("enclave_key")
def test_a_budget_is_counted_before_any_of_its_grant_is_written(run, monkeypatch):
    fail_writing(monkeypatch, "t.grant", copy.copy(FULL_DISK), "write")
    assert "No space left" in run(BUDGET, status=1)
    assert not Path("t.grant").exists()
    assert "8 bytes so far" in run(BUDGET.removesuffix("--again"), status=1)


def test_usage_and_version(run):
    assert "COMMAND" in run("", status=2)
    assert run("--version").startswith("glovebox 0.")


def test_help_imports_no_table_reader_or_framework():
    command = [sys.executable, "-X", "importtime", "-m", "glovebox", "seal", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--publish-categories" in done.stdout
    assert "argparse" in imported
    assert not imported & {"pyarrow", "tensorflow", "keras"}
