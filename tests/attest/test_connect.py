"""Attestation from end to end: a real `glovebox serve` on a mock SEV-SNP chip."""

import argparse
import contextlib
import socket
import threading

import mock_hardware
import pytest
from mock_hardware import MEASUREMENT, Chip, sign_report
from support import Served

import glovebox as gb
from glovebox.attest import snp
from glovebox.attest.evidence import report_data
from glovebox.cli.trust import add_trust_options, trust_options
from glovebox.client.connection import welcome
from glovebox.wire import codec, tls
from glovebox.wire.channel import Channel

TOKEN = "a-token-of-no-value"
TRUST = {"measurement": MEASUREMENT, "min_tcb": "snp=20", "token": TOKEN}
CHIP = Chip()


@pytest.fixture(autouse=True)
def pinned(monkeypatch):
    monkeypatch.setitem(snp.ROOTS, CHIP.root, "Milan")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    CHIP.save(folder := tmp_path_factory.mktemp("chip"))
    (folder / "token").write_text(TOKEN + "\n")
    return folder


@pytest.fixture(scope="module")
def guest(folder):
    command = mock_hardware.__file__, folder
    with Served("--token-file", folder / "token", command=command) as server:
        yield server


def ask(address, message):
    with contextlib.closing(Channel(tls.connect(address, 20)[0])) as channel:
        channel.send(codec.encode(message))
        return channel.receive()


@contextlib.contextmanager
def impostor(answer):
    """A server with a TLS key of its own. Gives its address and the greetings that it hears."""
    (context, fingerprint), heard = tls.server_context(), []

    def run():
        with contextlib.suppress(OSError):
            while True:
                with context.wrap_socket(listener.accept()[0], server_side=True) as secure:
                    heard.append((channel := Channel(secure)).receive())
                    channel.send(codec.encode(answer(heard[-1], fingerprint)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=run, daemon=True).start()
        yield tls.format_address(*listener.getsockname()), heard
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def evidence_over(data, key=bytes(32)):
    report = sign_report(CHIP.key, data)
    return {"kind": "snp", "report": report, "certificates": CHIP.table, "grant_key": key}


def test_an_attested_enclave_computes(guest):
    with gb.Enclave.connect(guest.address, **TRUST) as box:
        assert box.decrypt(box.encrypt(2.0) * 3) == 6


def test_the_command_line_options_reach_the_same_grant_key(guest, folder):
    add_trust_options(parser := argparse.ArgumentParser())
    flags = f"--measurement {MEASUREMENT} --min-tcb snp=20 --token-file".split()
    options = trust_options(parser.parse_args([*flags, str(folder / "token")]))
    assert options == TRUST
    by_key = welcome(guest.address, guest.fingerprint, token=TOKEN).grant_key
    assert welcome(guest.address, **options).grant_key == by_key


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"measurement": "ab" * 48}, "other software"),
        ({"measurement": MEASUREMENT[:64]}, "other software"),
        ({"measurement": MEASUREMENT[:16]}, "in full"),
        ({"measurement": ""}, "in full"),
        ({"min_tcb": "snp=21"}, "too low"),
        ({"collateral": "no such file"}, "cannot read the collateral"),
        ({"trust_key": "00" * 32}, "exactly one"),
        ({"measurement": None}, "exactly one"),
        ({"measurement": None, "trust_key": "00" * 32}, "checks no hardware"),
    ],
)
def test_other_requirements_are_refused(guest, change, words):
    with pytest.raises(gb.AttestationError, match=words):
        gb.Enclave.connect(guest.address, **TRUST | change)


def test_a_measurement_is_never_taken_as_a_key(guest):
    with pytest.raises(gb.AttestationError, match="other software"):
        gb.Enclave.connect(guest.address, **TRUST | {"measurement": guest.fingerprint})


def test_attestation_does_not_replace_the_token(guest):
    with pytest.raises(gb.EnclaveError, match="access token"):
        gb.Enclave.connect(guest.address, **TRUST | {"token": None})


@pytest.mark.parametrize("trick", ["relay", "old nonce", "other grant key", "no evidence"])
def test_an_impostor_is_refused_and_hears_no_token(guest, trick):
    def answer(hello, fingerprint):
        return {
            "relay": lambda: ask(guest.address, hello),
            "old nonce": lambda: evidence_over(report_data(bytes(32), fingerprint, bytes(32))),
            "other grant key": lambda: evidence_over(
                report_data(hello["nonce"], fingerprint, bytes(32)), b"k" * 32
            ),
            "no evidence": lambda: codec.encode_error(gb.PolicyError("no hardware")),
        }[trick]()

    words = "gave no evidence" if trick == "no evidence" else "not made for this connection"
    with impostor(answer) as (address, heard):
        for _ in range(2):
            with pytest.raises(gb.AttestationError, match=words):
                gb.Enclave.connect(address, **TRUST)
    assert [set(hello) for hello in heard] == [{"protocol", "nonce"}] * 2
    assert heard[0]["nonce"] != heard[1]["nonce"]


def test_the_grant_key_must_be_the_attested_one():
    def answer(hello, fingerprint):
        if "nonce" in hello:
            return evidence_over(report_data(hello["nonce"], fingerprint, bytes(32)))
        return {"grant_key": b"k" * 32, "constant_time": True}

    with impostor(answer) as (address, _), pytest.raises(gb.AttestationError, match="not attest"):
        welcome(address, **TRUST)


def test_a_malformed_challenge_is_refused(guest):
    for nonce in b"short", "text":
        assert (
            "malformed" in ask(guest.address, {"protocol": codec.PROTOCOL, "nonce": nonce})["text"]
        )
