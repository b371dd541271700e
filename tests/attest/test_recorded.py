"""Evidence that real SGX, TDX and SEV-SNP machines made. It is kept outside the repository."""

import json
import random
import ssl
import sys

import pytest
from mock_collateral import service
from mock_hardware import table_of
from support import ROOT

import glovebox as gb
from glovebox.attest.evidence import Evidence
from glovebox.attest.verify import Verifier

FOLDER = ROOT.parent / "shared" / "data" / "attestation"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="no recorded evidence")

THEN = 1751328000
MRENCLAVE = "33d8736db756ed4997e04ba358d27833188f1932ff7b1d156904d3f560452fbb"
SGX_STATUS = "ConfigurationAndSWHardeningNeeded"
LEVELS = {"genoa": "bootloader=10,snp=23,microcode=84", "turin": "fmc=1,snp=4,microcode=81"}


def read(name):
    return (FOLDER / name).read_bytes()


def flip(data, at, bits):
    return data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]


def case(name):
    """What it takes to accept the named evidence, if anything does."""
    if name == "sgx":
        report = read("sgx_quote.bin")
        found = MRENCLAVE, b"Hello, world!".ljust(64, b"\0"), "sgx_quote_collateral.json"
        rest = {"min_tcb": SGX_STATUS, "kind": "sgx"}
    elif name.startswith("tdx"):
        stem = name.replace("tdx", "tdx_quote")
        report = read(f"{stem}.bin")
        found = report[184:232].hex(), report[568:632], f"{stem}_collateral.json"
        rest = {"kind": "tdx"}
    elif name in ("genoa", "turin"):
        report = read(f"snp_{name}_microsoft_report.bin")
        chip = ssl.PEM_cert_to_DER_cert(read(f"snp_{name}_microsoft_vcek.pem").decode())
        found = report[0x90:0xC0].hex(), report[0x50:0x90], f"amd_{name}_ask_ark.pem"
        rest = {"min_tcb": LEVELS[name], "kind": "snp", "table": table_of(chip), "now": 1771545600}
    else:
        stem = f"snp_milan_{name}"
        hexed = name == "virtee"
        report = read(f"{stem}_report.{'hex' if hexed else 'bin'}")
        report = bytes.fromhex(report.decode()) if hexed else report
        found = report[0x90:0xC0].hex(), report[0x50:0x90], "amd_milan_ask_ark.pem"
        # Their firmware is older than the check for aliased memory.
        rest = {"min_tcb": "snp=5,alias_check=0", "kind": "snp"}
        rest["table"] = table_of(read(f"{stem}_vcek.der"))
    measurement, data, collateral = found
    common = {"report": report, "measurement": measurement, "data": data}
    return common | {"collateral": FOLDER / collateral} | rest


def check(kind, report, measurement, data, collateral, min_tcb=None, table=b"", now=THEN):
    Verifier(measurement, collateral, min_tcb).check(Evidence(kind, report, table), data, now)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("sgx", MRENCLAVE),
        ("tdx", "91eb2b44d141d4ec"),
        ("virtee", "7a1e5c266c0108db"),
        ("genoa", "5feee30d6d7e1a29"),
        ("turin", "6d6c354511d6f7c6"),
    ],
)
def test_it_is_accepted_until_anything_changes(name, start):
    good = case(name)
    assert good["measurement"].startswith(start)
    check(**good)
    for change, words in [
        ({"measurement": "0" * len(good["measurement"])}, f"its measurement is {start}"),
        ({"data": flip(good["data"], 63, 1)}, "not made for this connection"),
        ({"report": flip(good["report"], 400, 1)}, "altered"),
        ({"report": good["report"][:500]}, "not a well-formed"),
        ({"now": 2_100_000_000}, "expired"),
        ({"collateral": None}, "collateral"),
        ({"collateral": __file__}, "the collateral is not"),
    ]:
        with pytest.raises(gb.AttestationError, match=words):
            check(**good | change)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("sgx", {"min_tcb": None}, f"too low. Intel rates it {SGX_STATUS}.*INTEL-SA"),
        ("sgx", {"min_tcb": "SWHardeningNeeded"}, "firmware settings are unsafe"),
        ("sgx", {"min_tcb": "OutOfDate"}, "firmware settings are unsafe"),
        ("sgx", {"min_tcb": "Revoked"}, "must be one of"),
        ("sgx", {"collateral": FOLDER / "tdx_quote_collateral.json"}, "does not verify"),
        ("tdx_outdated", {"now": 1771545600}, "too low: it matches none"),
        ("google", {}, "debug mode"),
        ("virtee", {"min_tcb": "snp=5"}, "AMD-SB-3015"),
        ("genoa", {"min_tcb": "snp=24"}, "too low in snp"),
        ("genoa", {"min_tcb": "snp=23,mitigations=1"}, "version 3 shows none"),
        ("genoa", {"min_tcb": "snp=23,smt_disabled=1"}, "SMT"),
        ("turin", {"min_tcb": "snp=4,mitigations=0x7f"}, "0x40 .* vector is 0x3f"),
        ("virtee", {"min_tcb": "snp=9"}, "too low in snp.*bootloader=3,tee=0,snp=8,microcode=115"),
        ("virtee", {"collateral": FOLDER / "amd_genoa_ask_ark.pem"}, "no chain"),
    ],
)
def test_it_is_refused(name, change, words):
    with pytest.raises(gb.AttestationError, match=words):
        check(**case(name) | change)


@pytest.mark.parametrize(("name", "at", "bit"), [("sgx", 96, 2), ("tdx", 168, 1)])
def test_a_quote_with_the_debug_bit_is_refused_as_such(name, at, bit):
    good = case(name)
    with pytest.raises(gb.AttestationError, match="debug mode"):
        check(**good | {"report": flip(good["report"], at, bit)})


def test_a_tdx_measurement_may_go_on_to_the_boot_registers():
    good = case("tdx")
    assert good["data"].hex().startswith("9a9d48e7f6799642")
    registers = good["report"][376:520]
    check(**good | {"measurement": good["measurement"] + registers.hex()})
    with pytest.raises(gb.AttestationError, match="other software"):
        check(**good | {"measurement": good["measurement"] + flip(registers, 100, 1).hex()})


def test_a_turin_chain_is_recognised_but_did_not_sign_a_milan_report(tmp_path):
    chip = ssl.DER_cert_to_PEM_cert(read("snp_turin_virtee_vcek.der")).encode()
    (pem := tmp_path / "turin.pem").write_bytes(chip + read("amd_turin_ask_ark.pem"))
    with pytest.raises(gb.AttestationError, match="signature is wrong"):
        check(**case("virtee") | {"collateral": pem, "table": b""})


@pytest.mark.parametrize(("name", "signed"), [("sgx", 432), ("tdx", 632)])
def test_a_damaged_quote_is_only_ever_refused(name, signed):
    good, draw = case(name), random.Random(0)
    for _ in range(60):
        report = flip(good["report"], draw.randrange(signed), draw.randrange(1, 256))
        for quote in report, flip(report, draw.randrange(signed, len(report)), 0xFF):
            with pytest.raises(gb.AttestationError):
                check(**good | {"report": quote})


def test_the_turin_report_shows_its_mitigations():
    check(**case("turin") | {"min_tcb": "snp=4,mitigations=0x3f"})


@pytest.mark.parametrize("name", ["sgx", "tdx"])
def test_a_quote_verifies_with_collateral_from_a_url(name):
    good = case(name)
    with service(json.loads(good["collateral"].read_text())) as (url, _):
        check(**good | {"collateral": url})


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dcap_qvl", None)
    with pytest.raises(gb.AttestationError, match=r"glovebox-ml\[dcap\]"):
        check(**case("tdx"))
