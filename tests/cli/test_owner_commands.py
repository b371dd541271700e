import json
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from glovebox.cli.main import main
from glovebox.client import connection
from glovebox.errors import AttestationError
from glovebox.sealed import Policy, open_grant
from glovebox.sealed.files import read_owner_key

TABLE = "age,job\n34,baker\n41,smith\n29,baker\n"
GRANT = "grant t.sealed --enclave 127.0.0.1:1 -o t.grant"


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

    def grant_key(address, trust_key):
        assert address == "127.0.0.1:1"
        if trust_key != "right":
            raise AttestationError("The enclave has another key.")
        return key.public_key().public_bytes_raw()

    monkeypatch.setattr(connection, "grant_key", grant_key)
    return key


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
        "é,1.5,86400,7,1",
        "x,,86400,8,2",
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
    [("", Policy(), "only sealed to you"), ("--open", Policy(open=True), "every row")],
)
def test_grant(run, enclave_key, flag, policy, words):
    assert words in run(f"{GRANT} --key owner.key --trust-key right {flag}")
    grant = open_grant(Path("t.grant").read_bytes(), enclave_key)
    table_id = bytes.fromhex(json.loads(run("inspect t.sealed --json"))["tables"][0])
    assert grant.table == read_owner_key("owner.key").table_key(table_id)
    assert grant.policy == policy
    assert Path("t.grant").stat().st_mode & 0o777 == 0o600
    assert "A grant" in run("inspect t.grant")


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
