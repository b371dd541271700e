"""`glovebox serve`: who gets in, its limits, and how it stops."""

import contextlib
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import Served, eventually

import glovebox as gb
from glovebox.cli.main import main
from glovebox.cli.serve import size
from glovebox.wire import codec, tls

TOKEN = "0123456789abcdef"
CRAMPED = """
import sys, pathlib
from glovebox.attest import devices
from glovebox.cli.main import main
from glovebox.enclave import server
server.MAX_CONNECTIONS, server.MAX_HANDSHAKES, server._GREETING_SECONDS = 2, 2, 1.0
devices.GRAMINE = devices.TSM = pathlib.Path(sys.argv[1])
main(["serve", *sys.argv[2:]])
"""


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("GLOVEBOX_TOKEN", raising=False)


@pytest.fixture
def no_binding(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    (token := tmp_path_factory.mktemp("serve") / "token").write_text(f"{TOKEN}\r\n")
    command = "-c", CRAMPED, token.with_name("absent")
    with Served("--token-file", token, "--memory", "20M", command=command) as server:
        yield server
        assert server.stop() == b""


def admitted(server):
    """A connection, once the server has noticed that an earlier one is closed."""
    boxes = []

    def attempt():
        with contextlib.suppress(gb.EnclaveError):
            boxes.append(boxes[0] if boxes else server.connect(token=TOKEN))
        return boxes

    return eventually(attempt)[0]


@pytest.mark.usefixtures("no_binding")
@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "enclave.invalid:7000"])
def test_another_address_needs_a_token(address, capsys):
    assert main(["serve", "--listen", address]) == 1
    assert "needs an access token" in capsys.readouterr().err


@pytest.mark.usefixtures("no_binding")
@pytest.mark.parametrize("content", [b"", b"hunter2", b"hunter2 hunter2 hunter2", b"\xff" * 20])
def test_a_poor_token_is_refused_and_not_shown(content, tmp_path, capsys):
    (tmp_path / "token").write_bytes(content)
    assert main(["serve", "--token-file", str(tmp_path / "token")]) == 1
    assert main(["serve", "--token-file", "hunter2"]) == 1
    said = capsys.readouterr().err
    assert "16 to 1,024" in said
    assert "takes a path" in said
    assert "hunter2" not in said


@pytest.mark.usefixtures("no_binding")
def test_flags_are_checked():
    assert [size(text) for text in ("1k", "512M", "8GiB")] == [1 << 10, 512 << 20, 8 << 30]
    assert size("170000000") == 170_000_000
    for flags in ["--memory", "0G"], ["--memory", "8"], ["--token", TOKEN]:
        assert main(["serve", *flags]) == 2


@pytest.mark.parametrize("token", [None, TOKEN[:-1], TOKEN + "0"])
def test_a_wrong_token_is_refused(cramped, token):
    with pytest.raises(gb.EnclaveError, match="token is missing or wrong"):
        cramped.connect(token=token)


def test_without_hardware_no_measurement_is_accepted(cramped):
    with pytest.raises(gb.AttestationError, match="no hardware protection"):
        gb.Enclave.connect(cramped.address, measurement=cramped.fingerprint, token=TOKEN)


OLD = """
from glovebox.cli.main import main
from glovebox.wire import codec
codec.PROTOCOL = 1
main(["serve"])
"""


@pytest.mark.parametrize("trust", ["trust_key", "measurement"])
def test_an_enclave_of_protocol_1_gets_no_grant(owner, trust):
    sealed, grant = owner.seal({"x": np.ones(3)}), owner.path()
    with Served(command=("-c", OLD)) as old, pytest.raises(gb.EnclaveError, match="upgrade it"):
        gb.owner.grant(sealed, owner.key, grant, enclave=old.address, **{trust: old.fingerprint})
    assert not grant.exists()


def test_a_client_over_the_limit_is_told_so_and_gets_in_later(cramped):
    with admitted(cramped), admitted(cramped) as second:
        with pytest.raises(gb.EnclaveError, match="limit of 2 connections"):
            cramped.connect(token=TOKEN)
        second.close()
        with admitted(cramped) as third:
            assert third.decrypt(third.encrypt(1.0)) == 1


def test_strangers_are_dropped_even_if_they_keep_sending_and_clients_are_not(cramped):
    with (
        admitted(cramped) as box,
        socket.create_connection(tls.parse_address(cramped.address), 20) as silent,
        tls.connect(cramped.address, 20)[0] as slow,
    ):
        slow.sendall(codec.LENGTH.pack(4096))
        sent = 0
        with contextlib.suppress(OSError):
            while sent < 200 and not select.select([slow], [], [], 0.1)[0]:
                sent += slow.send(b"x")
        assert sent < 200
        assert silent.recv(1) == b""
        assert box.decrypt(box.encrypt(1.0)) == 1
    admitted(cramped).close()


def test_memory_is_limited_and_the_connection_survives(cramped):
    with admitted(cramped) as box:
        x = box.encrypt(np.ones(2000))
        with pytest.raises(gb.EnclaveError, match="of 20,971,520 free"):
            box.compute(x[:, None] * x)
        with pytest.raises(gb.EnclaveError, match="of 20,971,520 free"):
            box.encrypt(np.ones(3_000_000))
        assert box.decrypt(gb.sum(x)) == 2000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_core_dumps_are_off(cramped, box):
    for pid in cramped.process.pid, box._child.process.pid:
        assert psutil.Process(pid).rlimit(psutil.RLIMIT_CORE) == (0, 0)
        if (kept := Path(f"/proc/{pid}/coredump_filter")).exists():
            assert int(kept.read_text(), 16) == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly(stop, monkeypatch):
    monkeypatch.setenv("GLOVEBOX_TOKEN", TOKEN)
    with Served() as server, server.connect(token=TOKEN) as box:
        with pytest.raises(gb.EnclaveError, match="token"):
            server.connect()
        server.process.send_signal(stop)
        assert server.process.communicate(timeout=20) == (b"", b"")
        assert server.process.returncode == 0
        with pytest.raises(gb.EnclaveError, match="closed the connection"):
            box.encrypt(1.0)


def test_a_signal_that_another_thread_receives_stops_it_too():
    script = """
import signal, threading
from glovebox.cli.main import main
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
main(["serve"])
"""
    with Served(command=("-c", script)) as server, server.connect():
        server.process.terminate()
        assert server.process.wait(20) == 0
        server.stop()


def test_a_port_in_use_is_an_error(cramped):
    command = [sys.executable, "-m", "glovebox", "serve", "--listen", cramped.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith(f"glovebox: cannot listen on {cramped.address}")


def test_it_loads_no_verifier():
    code = "import sys, glovebox.cli.main, glovebox.enclave.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    found = {name for name in loaded if name.startswith(("glovebox.attest.", "dcap_qvl"))}
    assert found == {"glovebox.attest.devices", "glovebox.attest.evidence"}
