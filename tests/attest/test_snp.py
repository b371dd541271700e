"""Each check on an SEV-SNP report, with a chip of our own making."""

import random

import pytest
from mock_hardware import EXTENSIONS, MEASUREMENT, Chip, sign_report, table_of

import glovebox as gb
from glovebox.attest import snp
from glovebox.attest.evidence import Evidence
from glovebox.attest.verify import Verifier

DATA = bytes(range(64))
OLDER, NEWER = bytes([3, 1, 0, 0, 0, 0, 19, 200]), bytes([3, 1, 0, 0, 0, 0, 21, 200])


@pytest.fixture
def chip(monkeypatch):
    chip = Chip()
    monkeypatch.setitem(snp.ROOTS, chip.root, "Milan")
    return chip


def check(chip, table=None, min_tcb="snp=20,microcode=200", collateral=None, now=None, **fields):
    report = sign_report(chip.key, DATA, **fields)
    evidence = Evidence("snp", report, chip.table if table is None else table)
    Verifier(MEASUREMENT.upper(), collateral, min_tcb).check(evidence, DATA, now)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"policy": 0xB0000}, "debug mode"),
        ({"policy": 0x70000}, "migration agent"),
        ({"vmpl": 1}, "VMPL 0"),
        ({"chip_id": bytes(64)}, "hides the chip's id"),
        ({"chip_id": b"another"}, "another chip or patch level"),
        ({"tcb": NEWER}, "another chip or patch level"),
        ({"version": 1}, "has version 1"),
        ({"version": 6}, "has version 6"),
        ({"version": 99}, "has version 99"),
        ({"algorithm": 2}, "signature algorithm 2"),
        ({"signer": 1 << 2, "chip_id": b"", "table": b""}, r"cloud provider's key \(VLEK\)"),
        ({"signer": 2 << 2}, "not signed by the chip's key"),
        ({"signer": 7 << 2}, "not signed by the chip's key"),
        ({"signer": 2}, "not signed by the chip's key"),
        ({"signer": 1 << 5}, "reserved"),
        ({"policy": 0x10000}, "reserved"),
        ({"policy": 0x30000 | 1 << 26}, "reserved"),
        ({"version": 2}, "reserved"),  # It has no CPUID.
        *(({"stray_byte": at}, "reserved") for at in (0x49, 0x4F, 0x18B, 0x19F, 0x1EB, 0x1EF)),
        *(({"stray_byte": at}, "reserved") for at in (0x208, 0x29F)),
        ({"cpuid": b"\x19\x11\1"}, "model 0x11, but its certificates are for Milan"),
        ({"cpuid": b"\x1a\1\1", "version": 3}, "family 0x1a"),
        ({"current": OLDER, "committed": OLDER}, "reported TCB .* is above"),
        ({"committed": NEWER}, "committed TCB .* is above"),
        ({"committed_firmware": bytes([0, 56, 1])}, "older firmware"),
        ({"committed": OLDER}, "too low in snp: it can be rolled back to .*snp=19"),
        ({"launch": OLDER}, "too low in snp: the guest was launched under .*snp=19"),
        ({"platform": 0x01}, "AMD-SB-3015.*alias_check=0"),
        ({"policy": 0x30000 | 1 << 21}, "CXL.*cxl_disabled=0"),
        ({"min_tcb": "snp=20,mitigations=0x1f"}, "lacks the mitigations 0x14"),
        ({"min_tcb": "snp=20,mitigations=3", "mitigations": 9}, "current mitigation vector is 0x9"),
        ({"min_tcb": "snp=20,mitigations=3", "launch_mitigations": 9}, "launch mitigation vector"),
        ({"min_tcb": "snp=20,mitigations=1", "version": 4}, "version 4 shows none"),
        ({"min_tcb": "alias_check=0"}, "needs your minimum TCB"),
        ({"min_tcb": "snp=20,alias_check=2"}, "needs your minimum TCB"),
        ({"min_tcb": "snp=20,mitigations=3f"}, "needs your minimum TCB"),
        ({"min_tcb": "bootloader=3,microcode=201"}, "too low in microcode"),
        ({"min_tcb": None}, "has bootloader=3,tee=1,snp=20,microcode=200"),
        ({"min_tcb": "UpToDate"}, "needs your minimum TCB"),
        ({"min_tcb": "snp=1,mircocode=255"}, "'mircocode=255' is no setting.*your minimum TCB"),
        ({"min_tcb": "snp=99,snp=1"}, "needs your minimum TCB"),
        ({"now": 0}, "not valid yet"),
        ({"now": 1e10}, "expired"),
        ({"table": b""}, "no chain"),
        ({"collateral": __file__}, "as PEM"),
        ({"collateral": "https://127.0.0.1"}, "not a URL"),
    ],
)
def test_one_change_turns_acceptance_into_refusal(chip, change, words):
    check(chip)
    with pytest.raises(gb.AttestationError, match=words):
        check(chip, **change)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2, "cpuid": b""},
        {"version": 3},
        {"version": 4},
        {"signer": 1},  # The guest has an author key.
        {"platform": 0x65},
        {"current": NEWER, "firmware": bytes([0, 56, 1])},  # An update that is not committed yet.
        {"current": NEWER, "committed": NEWER, "launch": NEWER},
        {"launch": OLDER, "min_tcb": "snp=19"},
        {"min_tcb": " snp=020 , tee=1"},
        {"min_tcb": "snp=20,mitigations=0x0A"},
        {"min_tcb": "mitigations=11,snp=20"},
    ],
)
def test_it_is_accepted(chip, change):
    check(chip, **change)


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("alias_check", {}, {"platform": 0xDF}),
        ("cxl_disabled", {}, {"policy": 0x230000}),
        ("smt_disabled", {"policy": 0x20000}, {}),
        ("rapl_disabled", {"policy": 0x830000}, {}),
        ("ciphertext_hiding", {"policy": 0x1030000}, {}),
        ("page_swap_disabled", {"policy": 0x2030000}, {}),
    ],
)
def test_the_owner_can_require_or_waive_a_protection(chip, name, present, absent):
    check(chip, min_tcb=f"snp=20,{name}=1", **present)
    check(chip, min_tcb=f"snp=20,{name}=0", **absent)
    with pytest.raises(gb.AttestationError, match=f"accept the risk with {name}=0"):
        check(chip, min_tcb=f"snp=20,{name}=1", **absent)


def test_genoas_root_certifies_bergamo_too_but_not_milan(chip, monkeypatch):
    monkeypatch.setitem(snp.ROOTS, chip.root, "Genoa")
    check(chip, cpuid=b"\x19\x11\1")
    check(chip, cpuid=b"\x19\xa0\2")
    with pytest.raises(gb.AttestationError, match="certificates are for Genoa"):
        check(chip)


def test_a_revocation_list_in_the_collateral_is_obeyed(chip, tmp_path):
    pem = tmp_path / "collateral.pem"
    for text in chip.crl(2), chip.crl() + chip.pem, Chip().crl(1) + chip.crl():
        pem.write_bytes(text)
        check(chip, collateral=pem)
    for crl, words in [
        (chip.crl(2, 1), "has revoked"),
        (chip.crl(until=2021), "revocation list .* has expired"),
        (Chip().crl(), "not from this chip's root"),
        (chip.crl().replace(b"\nM", b"\nA", 1), "as PEM"),
    ]:
        pem.write_bytes(chip.pem + crl)
        with pytest.raises(gb.AttestationError, match=words):
            check(chip, collateral=pem)


def test_every_link_must_lead_to_a_pinned_root(chip, tmp_path):
    other = Chip()
    (pem := tmp_path / "chain.pem").write_bytes(chip.pem)
    check(chip, b"", collateral=pem)
    for own in range(1, 4):
        with pytest.raises(gb.AttestationError, match="no chain"):
            check(other, table_of(*other.ders[:own], *chip.ders[own:]))
    with pytest.raises(gb.AttestationError, match="signature is wrong"):
        check(other, collateral=pem)


def test_turin_has_its_own_layout(monkeypatch):
    chip = Chip(EXTENSIONS | {"3.9": b"\2\1\7", "4": b"eight by"})
    monkeypatch.setitem(snp.ROOTS, chip.root, "Turin")
    fields = {"tcb": bytes([7, 3, 1, 20, 0, 0, 0, 200]), "chip_id": b"eight by"}
    fields["cpuid"] = b"\x1a\2\1"
    check(chip, min_tcb="fmc=7,snp=20", **fields)
    with pytest.raises(gb.AttestationError, match="too low in snp: the guest was launched"):
        check(chip, launch=bytes([7, 3, 1, 19, 0, 0, 20, 200]), **fields)
    with pytest.raises(gb.AttestationError, match="too low in fmc"):
        check(chip, min_tcb="fmc=8", **fields)


def test_damaged_evidence_is_only_ever_refused(chip):
    draw, report = random.Random(0), sign_report(chip.key, DATA)
    verifier = Verifier(MEASUREMENT, None, "snp=0")

    verifier.check(Evidence("snp", report, chip.table), DATA)

    def damaged(data, start, stop):
        at = draw.randrange(start, stop)
        return data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :]

    for _ in range(50):
        for evidence in (
            Evidence("snp", damaged(report, 0, len(report)), chip.table),
            Evidence("snp", report, damaged(chip.table, 96, len(chip.table) - len(chip.ders[2]))),
            Evidence("snp", report[: draw.randrange(1184)], chip.table),
            Evidence("snp", report, draw.randbytes(draw.randrange(300))),
            Evidence("other", report, chip.table),
        ):
            with pytest.raises(gb.AttestationError):
                verifier.check(evidence, DATA)
