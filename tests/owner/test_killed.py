"""A command that is killed leaves no plaintext, key or grant behind."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import eventually, people

import glovebox as gb

# Runs a command, and waits for a line once its draft is written, or just before it is moved.
PAUSING = """
import os, signal, sys, threading
import glovebox as gb
from glovebox.cli import main, open as open_

traits, command = sys.argv[1].split(","), sys.argv[2:]
for number in (signal.SIGHUP, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN if "nohup" in traits else signal.SIG_DFL)
if "named" in traits:
    os.O_TMPFILE = os.O_DIRECTORY  # As a kernel without it sees the flag.
if "large" in traits:
    open_._IN_MEMORY_BYTES = 0
if "no shell" in traits:
    import subprocess
    subprocess.Popen = lambda *_, **__: open("missing")
module, step = os, "replace" if "moving" in traits else "fsync"
if "sealing" in traits:
    module, step = gb.owner, "seal"
real = getattr(module, step)

def pause(*args, **options):
    setattr(module, step, real)
    print("paused", flush=True)
    sys.stdin.readline()
    return real(*args, **options)

setattr(module, step, pause)
if "thread" in traits:
    thread = threading.Thread(target=gb.owner.open, args=command)
    thread.start()
    thread.join()
else:
    sys.exit(main.main(command))
"""
OPEN = "open table --key key -o"
unnamed_files = pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs Linux")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    gb.owner.keygen("key")
    gb.owner.seal(people(), "key", "table")
    (tmp_path / "earlier.csv").write_text("age\n1\n")


@pytest.fixture
def unchanged(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    return lambda: len(os.listdir()) == len(before) and files() == before


@contextmanager
def paused(command, traits=""):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    arguments = [sys.executable, "-c", PAUSING, traits, *command.split()]
    with subprocess.Popen(arguments, **pipes, start_new_session=True) as process:
        assert process.stdout.readline() == b"paused\n"
        yield process


def end(process, number):
    os.killpg(process.pid, number)
    assert process.wait(60) == -number


@unnamed_files
@pytest.mark.parametrize(
    ("command", "traits", "number"),
    [
        (f"{OPEN} out.csv", "", signal.SIGTERM),
        (f"{OPEN} out.parquet", "", signal.SIGHUP),
        (f"{OPEN} out.npz", "", signal.SIGKILL),
        (f"{OPEN} earlier.csv", "large", signal.SIGKILL),
        (f"{OPEN} out.parquet", "large", signal.SIGKILL),
        (f"{OPEN} out.npz", "large", signal.SIGTERM),
        ("table key out.csv", "thread", signal.SIGTERM),
        ("keygen -o second", "", signal.SIGKILL),
        ("seal earlier.csv --key key -o second", "", signal.SIGKILL),
        ("grant table --key key -o grant --enclave {0.address} --trust-key {0.fingerprint}", "", 9),
    ],
)
def test_a_draft_has_no_name(served, unchanged, command, traits, number):
    with paused(command.format(served), traits) as process:
        assert unchanged()
        end(process, number)
    assert unchanged()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("traits", ["named,no shell", "moving,no shell"])
def test_a_named_draft_is_gone_before_its_process(unchanged, traits, number):
    with paused(f"{OPEN} earlier.csv", traits) as process:
        assert not unchanged()
        end(process, number)
    assert unchanged()


@pytest.mark.parametrize(
    ("command", "traits", "number"),
    [
        (f"{OPEN} earlier.csv", "named", signal.SIGKILL),
        (f"{OPEN} earlier.csv", "moving", signal.SIGKILL),
        ("table key out.csv", "named,thread", signal.SIGTERM),
        ("keygen -o second", "named", signal.SIGKILL),
    ],
)
def test_a_named_draft_goes_even_if_no_handler_runs(unchanged, command, traits, number):
    with paused(command, traits) as process:
        assert not unchanged()
        end(process, number)
    assert eventually(unchanged)


def test_an_ignored_signal_stays_ignored(tmp_path):
    with paused(f"{OPEN} out.csv", "named,nohup") as process:
        os.killpg(process.pid, signal.SIGHUP)
        process.communicate(b"\n")
    assert process.returncode == 0
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 41


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_demo_leaves_no_key(tmp_path, number):
    with paused("demo earlier.csv --label age", "sealing") as process:
        (key,) = tmp_path.glob("*/owner.key")
        end(process, number)
    assert eventually(lambda: not key.exists())
