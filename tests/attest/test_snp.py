"""Each check on an SEV-SNP report, with a chip of our own making."""

import random

import pytest
from mock_hardware import EXTENSIONS, MEASUREMENT, Chip, sign_report, table_of

import glovebox as gb
from glovebox.attest import snp
from glovebox.attest.evidence import Evidence
from glovebox.attest.verify import Verifier

DATA = bytes(range(64))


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
        ({"chip_id": bytes(64)}, "another chip or patch level"),
        ({"tcb": bytes([3, 1, 0, 0, 0, 0, 21, 200])}, "another chip or patch level"),
        ({"min_tcb": "bootloader=3,microcode=201"}, "too low in microcode"),
        ({"min_tcb": None}, "has bootloader=3,tee=1,snp=20,microcode=200"),
        ({"min_tcb": "UpToDate"}, "needs your minimum TCB"),
        ({"min_tcb": "snp=1,mircocode=255"}, "needs your minimum TCB"),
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
    check(chip, min_tcb="fmc=7,snp=20", **fields)
    with pytest.raises(gb.AttestationError, match="too low in fmc"):
        check(chip, min_tcb="fmc=8", **fields)


def test_damaged_evidence_is_only_ever_refused(chip):
    draw, report = random.Random(0), sign_report(chip.key, DATA)
    verifier = Verifier(MEASUREMENT, None, "snp=0")

    def damaged(data, start, stop):
        at = draw.randrange(start, stop)
        return data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :]

    for _ in range(50):
        for evidence in (
            Evidence("snp", damaged(report, 0, 0x330), chip.table),
            Evidence("snp", report, damaged(chip.table, 96, len(chip.table) - len(chip.ders[2]))),
            Evidence("snp", report[: draw.randrange(1184)], chip.table),
            Evidence("snp", report, draw.randbytes(draw.randrange(300))),
            Evidence("other", report, chip.table),
        ):
            with pytest.raises(gb.AttestationError):
                verifier.check(evidence, bytes(64))
