"""Evidence is made through mock folders."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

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
    monkeypatch.setattr(devices, "SYS_CLASS", tmp_path / "class")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It moves only when someone sleeps."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(devices, "time", clock)
    monkeypatch.setattr(devices, "_last_snp_request", float("-inf"))
    return clock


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


@pytest.mark.parametrize(
    ("provider", "expected"), [("sev_guest", [0, 3, 6, 9]), ("tdx_guest", [0, 1, 2, 3])]
)
def test_snp_requests_are_two_seconds_apart_even_after_a_failure(
    monkeypatch, tmp_path, clock, provider, expected
):
    times = []

    def take_a_second(data):
        times.append(clock.now)
        clock.sleep(1)
        return broken(data) if len(times) == 2 else sign(data)

    monkeypatch.setattr(devices, "TSM", configfs(tmp_path, provider, take_a_second))
    with ThreadPoolExecutor(4) as pool:
        requests = [pool.submit(devices.make_evidence, DATA) for _ in range(4)]
    assert sum(request.exception() is None for request in requests) == 3
    assert times == expected


def test_a_request_that_would_wait_too_long_never_reaches_the_device(monkeypatch, tmp_path):
    asked, started, done = [], threading.Event(), threading.Event()

    def stall(data):
        asked.append(data)
        started.set()
        done.wait(20)
        return sign(data)

    monkeypatch.setattr(devices, "TSM", configfs(tmp_path, "sev_guest", stall))
    monkeypatch.setattr(devices, "_QUEUE_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(devices.make_evidence, DATA)
        started.wait(20)
        with pytest.raises(gb.AttestationError, match="try again shortly"):
            devices.make_evidence(bytes(64))
        done.set()
    assert asked == [DATA]
    assert devices.make_evidence(DATA).report == sign(DATA)


AZURE = {"dmi/id/chassis_asset_tag": "7783-7084-3265-9085-8269-3286-77\n"}
TPM = {"tpm/tpm0/dev": "10:224\n"}


@pytest.mark.parametrize(
    ("files", "provider", "words"),
    [
        (AZURE | TPM, None, "attests through that vTPM"),
        (AZURE | TPM, "", "attests through that vTPM"),
        (AZURE | TPM, "tdx_guest", "attests through that vTPM"),
        ({"misc/sev-guest/dev": "10:122\n"}, None, "cannot reach configfs-tsm"),
        ({"misc/tdx_guest/dev": "10:122\n"}, None, "cannot reach configfs-tsm"),
        (AZURE, None, "no hardware protection"),
        (TPM | {"dmi/id/chassis_asset_tag": "None\n"}, None, "no hardware protection"),
        ({}, "", "no hardware protection"),
    ],
)
def test_a_machine_without_a_working_device_says_what_it_is(
    monkeypatch, tmp_path, files, provider, words
):
    for name, text in files.items():
        (file := devices.SYS_CLASS / name).parent.mkdir(parents=True)
        file.write_text(text)
    if provider is not None:
        monkeypatch.setattr(devices, "TSM", configfs(tmp_path, provider, broken))
    with pytest.raises(gb.AttestationError, match=words) as caught:
        devices.make_evidence(DATA)
    assert ("--trust-key" in str(caught.value)) == (words == "no hardware protection")
    assert len(str(caught.value)) <= 300  # What a verifier quotes.


def test_parts_of_the_wrong_size_are_refused():
    with pytest.raises(gb.AttestationError, match="64 bytes"):
        devices.make_evidence(bytes(65))
    with pytest.raises(gb.AttestationError, match="wrong size"):
        report_data(bytes(33), "00" * 32, bytes(31))
