"""`glovebox worker`, and the options that name workers."""

import contextlib
import socket
import tomllib

import numpy as np
import pytest
from crew import Spy, error, keys, normal, serving
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

import glovebox as gb
from glovebox.cli.main import main
from glovebox.enclave.memory import Memory
from glovebox.enclave.shares.exchange import exchange
from glovebox.enclave.shares.links import Link
from glovebox.enclave.shares.weights import WeightCache
from glovebox.sealed.grant import Policy, open_grant
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.owner_key import OwnerKey
from glovebox.wire import codec, tls
from glovebox.wire.bulk import BulkSocket
from glovebox.wire.channel import Channel

TOKEN = "0123456789abcdef"
A, B = "a" * 64, "b" * 64
X, W = normal(48, 64), normal(64, 40)


@pytest.fixture(autouse=True)
def no_tokens(monkeypatch):
    for name in ("GLOVEBOX_TOKEN", "GLOVEBOX_WORKER_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A worker with a token and little memory."""
    (token := (folder := tmp_path_factory.mktemp("guarded")) / "token").write_text(TOKEN)
    with Spy(folder, "--token-file", token, "--memory", "1M") as worker:
        yield worker


def test_the_commands_together(workers, guarded, owner, capsys):
    team, token = [workers[0], guarded], guarded.folder / "token"
    assert guarded.first_line == f"listening on {guarded.address} key {guarded.fingerprint}\n"
    with serving([worker.address for worker in team], "--worker-token-file", token) as server:
        sealed, grant = owner.seal({"x": X}), owner.path()
        where = ["--enclave", server.address, "--trust-key", server.fingerprint]
        named = [f"--worker={key.upper()}" for key in keys(team)]
        files = map(str, [sealed, "--key", owner.key, "-o", grant])
        assert main(["grant", *files, *where, "--reveal-bytes", "9999", *named]) == 0
        assert "Any two that pool what they get can read the table" in capsys.readouterr().out
        with server.connect() as box:
            assert error(box.decrypt(box.load(sealed, grant=grant)["x"] @ W), X @ W) < 2e-4
    assert len(workers[0].seen()) == 1


def test_only_a_worker_that_takes_the_token_is_linked(guarded, served):
    assert Link(guarded.address, TOKEN).failure is None
    for address, token in [(guarded.address, None), (guarded.address, A), (served.address, None)]:
        assert "refused" in Link(address, token).failure
    with pytest.raises(gb.EnclaveError):
        guarded.connect(token=TOKEN)


def test_a_worker_short_of_memory_drops_old_weights_then_refuses(workers, guarded):
    team, weights = (
        [Link(w.address, TOKEN) for w in (workers[0], guarded)],
        WeightCache(Memory(1 << 24)),
    )
    out = np.empty((48, 100), np.float32)
    for seed in [*range(14), 13, 0]:
        assert exchange(team, weights, X, w := normal(64, 100, seed=seed), None, False, out)
        assert error(out, X @ w) < 2e-4
    assert 1 < len(team[1].held) < len(team[0].held) == 14
    assert ["right" in r for r in workers[0].seen()] == [True] * 14 + [False] * 2
    large = normal(300, 300)
    assert not exchange(team, weights, large, large, None, False, large.copy())
    assert team[1].failure == "is out of memory"


def test_a_worker_refuses_malformed_requests_and_goes_on(workers):
    ones = np.ones((2, 2), np.int32)
    side = [[ones], [2, 2], False]
    good = {"left": side, "right": side, "name": b"w", "flipped": False}
    changes = [
        {"left": None},
        {"left": [[], [2, 2], False]},
        {"left": [[b"short"], [2, 2], False]},
        {"left": [[bytes(32)], [2, 5000], False]},
        {"left": [[bytes(32)], [0, 2], False]},
        {"left": [[bytes(32)], [2, 3], False]},
        {"left": [[np.float32(ones)], [2, 2], False]},
        {"left": [[ones], [1, 4], False]},
        {"name": None},
        {"name": 7},
        {"name": b"unknown", "right": None},
        {"flipped": 1},
    ]
    with contextlib.closing(Channel(tls.connect(workers[0].address, 20)[0])) as channel:

        def ask(message):
            channel.send(codec.encode(message))
            while (reply := channel.receive()) is None:
                pass
            return reply

        ask({"protocol": codec.PROTOCOL, "token": ""})
        channel.socket = BulkSocket(channel.socket, channel.receive()["key"], is_worker=False)
        assert all("error" in ask(good | change) for change in changes)
        assert (ask(good)["product"] == 2).all()


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("worker --listen 0.0.0.0:0", "GLOVEBOX_WORKER_TOKEN"),
        ("serve --worker 127.0.0.1:1", "at least two"),
        ("serve --worker 127.0.0.1:1 --worker 127.0.0.1:1", "another address"),
        (f"serve --worker {A} --worker {B}", "HOST:PORT"),
        (
            "serve --worker 127.0.0.1:1 --worker 127.0.0.1:2 --worker-token-file T --token-file T",
            "own",
        ),
        ("manifest --worker localhost:1 --worker localhost:2 -o out", "IP address"),
        (f"grant S --key K --enclave 127.0.0.1:1 --trust-key {A} --worker {A} -o G", "2 to 64"),
        (f"grant S --key K --enclave 127.0.0.1:1 --trust-key {A} --worker h:1 -o G", "hex digits"),
    ],
)
def test_mistakes_are_refused_with_a_remedy(command, remedy, tmp_path, monkeypatch, capsys):
    for name in ("create_server", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it would use the network"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "T").write_text(TOKEN)
    assert main(command.split()) == 1
    assert remedy in capsys.readouterr().err


def test_a_manifest_fixes_the_workers_and_passes_their_token(tmp_path):
    flags = ["--worker", "127.0.0.1:7001", "--worker", "127.0.0.1:7002"]
    assert main(["manifest", *flags, "-o", str(tmp_path / "out")]) == 0
    loader = tomllib.loads((tmp_path / "out").read_text())["loader"]
    assert " ".join(flags) in " ".join(loader["argv"])
    assert loader["env"]["GLOVEBOX_WORKER_TOKEN"] == {"passthrough": True}


def test_a_grant_lists_each_key_once_and_in_order():
    key, table = X25519PrivateKey.generate(), OwnerKey(bytes(32)).new_table_key()

    def reopened(workers):
        blob = seal_grant(table, Policy(workers=workers), key.public_key().public_bytes_raw())
        return open_grant(blob, key).policy.workers

    assert reopened((A, B)) == (A, B)
    many = tuple(f"{number:064x}" for number in range(65))
    for workers in [(B, A), (A, A), (A.upper(), B), (A[1:], B), (A + "\n", B), (1, 2), A, many]:
        with pytest.raises(gb.IntegrityError):
            reopened(workers)
