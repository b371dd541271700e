"""Evidence is made through mock folders."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest
from mock_hardware import configfs, gramine

import glovebox as gb
from glovebox.attest import devices
from glovebox.attest.evidence import report_data

DATA = bytes(range(64))


def sign(data):
    return b"signed " + data


@pytest.fixture(autouse=True)
def no_real_devices(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "GRAMINE", tmp_path / "absent")
    monkeypatch.setattr(devices, "TSM", tmp_path / "absent")


def test_under_gramine_each_thread_gets_its_own_quote(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "GRAMINE", gramine(tmp_path, "dcap", sign))
    requests = [bytes([number]) * 64 for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(devices.make_evidence, requests))
    assert found == [("sgx", sign(data), b"") for data in requests]


def test_gramine_without_sgx_gives_none(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "GRAMINE", gramine(tmp_path, "none", sign))
    with pytest.raises(gb.AttestationError, match="no hardware protection"):
        devices.make_evidence(DATA)


@pytest.mark.parametrize(
    ("provider", "kind", "table"), [("tdx_guest", "tdx", b""), ("sev_guest", "snp", b"table")]
)
def test_a_guest_gives_evidence_and_leaves_no_folder(monkeypatch, tmp_path, provider, kind, table):
    monkeypatch.setattr(devices, "TSM", configfs(tmp_path, provider, sign, b"table"))
    assert devices.make_evidence(DATA) == (kind, sign(DATA), table)
    assert not list(tmp_path.iterdir())


def broken(data):
    raise OSError(errno.EIO, "no quoting service")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"provider": "arm_cca_guest"}, "neither TDX nor SEV-SNP"),
        ({"writes": 2}, "another process"),
        ({"sign": broken}, "no quoting service"),
    ],
)
def test_a_guest_that_fails_says_why_and_leaves_no_folder(monkeypatch, tmp_path, change, words):
    device = configfs(tmp_path, **{"provider": "tdx_guest", "sign": sign} | change)
    monkeypatch.setattr(devices, "TSM", device)
    with pytest.raises(gb.AttestationError, match=words):
        devices.make_evidence(DATA)
    assert not list(tmp_path.iterdir())


def test_parts_of_the_wrong_size_are_refused():
    with pytest.raises(gb.AttestationError, match="64 bytes"):
        devices.make_evidence(bytes(65))
    with pytest.raises(gb.AttestationError, match="wrong size"):
        report_data(bytes(33), "00" * 32, bytes(31))
