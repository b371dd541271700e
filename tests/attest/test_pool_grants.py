"""`grant --roster`, for real served enclaves on a mock SEV-SNP chip. It needs no Ray."""

import contextlib
import dataclasses
import socket
from fractions import Fraction
from pathlib import Path

import mock_hardware
import numpy as np
import pytest
from mock_hardware import MEASUREMENT, Chip
from privately import Sums
from support import Served, people

import glovebox as gb
from glovebox.attest import snp
from glovebox.cli.main import main
from glovebox.client import connection
from glovebox.owner import granting
from glovebox.owner.pool_granting import split_policy
from glovebox.owner.roster import RosterEntry, write_roster
from glovebox.sealed.files import read_owner_key
from glovebox.sealed.grant import Policy
from glovebox.sealed.ledger import parse_ledger

TOKEN, CHIP = "a-token-of-no-value", Chip()
ATTESTED = {"measurement": MEASUREMENT, "min_tcb": "snp=20"}
WITHOUT_CORE = (
    "import runpy, sys; sys.modules['glovebox._native'] = None; "
    "runpy.run_module('glovebox', run_name='__main__')"
)


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    CHIP.save(folder := tmp_path_factory.mktemp("chip"))
    (folder / "token").write_text(TOKEN)
    flags, command = ("--token-file", folder / "token"), (mock_hardware.__file__, folder)
    with Served(*flags, command=command) as first, Served(*flags, command=command) as second:
        yield first, second


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(snp.ROOTS, CHIP.root, "Milan")
    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("key")
    gb.owner.seal(people(), "key", "table")


@pytest.fixture
def greeted(monkeypatch):
    """The addresses that have been sent a token."""
    addresses, request = [], connection.Connection.request

    def spy(self, message):
        if "token" in message:
            addresses.append(self.address)
        return request(self, message)

    monkeypatch.setattr(connection.Connection, "request", spy)
    return addresses


def entries(servers, token=TOKEN):
    return [RosterEntry(server.address, server.fingerprint, token) for server in servers]


def grant(members, **options):
    fingerprint = write_roster("pool.json", members)
    if "measurement" not in options:
        options.setdefault("trust_key", fingerprint)
    return gb.owner.grant("table", "key", "grant", roster="pool.json", **options)


def refused(error, words, members, **options):
    with pytest.raises(error, match=words) as caught:
        grant(members, **{"reveal_bytes": 64} | options)
    assert {path.name for path in Path().iterdir()} == {"key", "table", "pool.json"}
    return str(caught.value)


def ledger():
    found = parse_ledger(Path("key.ledger").read_bytes(), read_owner_key("key"))
    return [entry.policy for entry in found]


def test_the_members_together_release_no_more_than_the_one_budget(guests, served):
    members, released = (*guests, served), []
    said = grant(entries(members), reveal_bytes=50)
    assert "read 50 bytes in all" in said
    assert "trusting 3 enclaves by their keys alone" in said
    assert "each has 16 bytes. That makes 48 bytes, and the ledger counts all 50" in said
    for server in members * 2:
        with server.connect(token=TOKEN) as box, contextlib.suppress(gb.PolicyError):
            table = box.load("table", grant="grant")
            for row in range(40):
                released.append(box.decrypt(table["age"][row]))
    assert released == list(people()["age"][:2]) * 3
    assert ledger() == [Policy(reveal_bytes=50)]


def test_each_member_keeps_its_own_part(guests):
    grant(entries(guests), reveal_bytes=16)
    with guests[0].connect(token=TOKEN) as first, guests[1].connect(token=TOKEN) as second:
        tables = [box.load("table", grant="grant") for box in (first, second)]
        with pytest.raises(gb.PolicyError, match=r"16 bytes .* has 8 left"):
            first.decrypt(tables[0]["age"][:2])
        first.decrypt(tables[0]["age"][0])
        assert [table.budget.reveal_bytes for table in tables] == [0, 8]


def test_a_private_run_can_spend_only_one_part(guests):
    said = grant(entries(guests), epsilon=1, delta=1e-5)
    assert "up to epsilon 1 and delta 1e-05" in said
    assert "each has epsilon 0.5 and delta 5e-06" in said
    assert "can spend only one part" in said
    for server in guests:
        with server.connect(token=TOKEN) as box:
            table = box.load("table", grant="grant")
            with pytest.raises(gb.PolicyError, match=r"has 0\.5 and 5e-06 left"):
                Sums(box, [table["hours"]], lambda x: [x], gb.Privacy(0.6, 1e-6, 1))
            Sums(box, [table["hours"]], lambda x: [x], gb.Privacy(0.5, 5e-6, 1)).step()
            assert (table.budget.epsilon, table.budget.delta) == (0, 0)
    assert ledger() == [Policy(epsilon=1, delta=1e-5)]


def test_the_parts_are_the_largest_that_never_add_up_to_more_than_the_whole():
    for epsilon in (1.0, 0.3, 2.0, 1e-5, *np.random.default_rng(0).random(20).tolist()):
        for members in range(1, 257):
            part = split_policy(Policy(epsilon=epsilon, delta=epsilon / 7), members)
            for share, whole in ((part.epsilon, epsilon), (part.delta, epsilon / 7)):
                larger = float(np.nextafter(share, 9))
                exact = Fraction(repr(whole)) / members
                assert Fraction(repr(share)) <= exact < Fraction(repr(larger))
    assert split_policy(Policy(reveal_bytes=2**63 - 1), 2).reveal_bytes == 2**62 - 1


def test_a_budget_that_is_too_small_to_split_is_refused(guests):
    refused(gb.ShapeError, "1 leaves each with none", entries(guests), reveal_bytes=1)
    refused(gb.ShapeError, "too small", entries(guests), reveal_bytes=0, epsilon=1, delta=5e-324)


def test_budgets_of_pools_and_of_single_enclaves_add_up(guests, served):
    grant(entries(guests), reveal_bytes=64)
    with pytest.raises(gb.PolicyError, match="total is 64 bytes so far"):
        grant(entries(guests), reveal_bytes=16)
    assert "that makes 80 bytes" in grant(entries(guests), reveal_bytes=16, again=True)
    single = {"enclave": served.address, "trust_key": served.fingerprint}
    said = gb.owner.grant("table", "key", "one", **single, reveal_bytes=8, again=True)
    assert "that makes 88 bytes" in said


def test_an_enclave_outside_the_pool_is_told_so(guests, remote):
    assert "split" not in grant(entries(guests))
    with pytest.raises(gb.IntegrityError, match="not one of its members"):
        remote.load("table", grant="grant")


def test_a_roster_cannot_vouch_for_itself(guests, served, greeted):
    error, members = gb.AttestationError, entries(guests)
    trusted = write_roster("pool.json", members)
    refused(error, "cannot vouch for its own", members, trust_key=None)
    refused(error, "exactly one", members, trust_key=trusted, **ATTESTED)
    refused(error, "64 hex digits", members, trust_key=trusted[:-1])
    refused(error, "64 hex digits", members, trust_key=[])
    refused(error, "Member 2 .* did not give", members, trust_key=guests[0].fingerprint)
    for others in ([*guests, served], [guests[0], served], guests[:1]):
        said = refused(error, "not list the pool that you", entries(others), trust_key=trusted)
        assert write_roster("pool.json", entries(others)) not in said
    assert greeted == []


def test_a_member_that_is_not_the_one_listed_gets_no_token(guests, served, greeted):
    first, second = entries(guests, token=None)
    members = [first, dataclasses.replace(second, address=served.address)]
    refused(gb.AttestationError, "member 2 of 2: .* not have the key", members, token=TOKEN)
    assert greeted == [first.address]


def test_one_unreachable_member_grants_nothing(guests):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        absent = RosterEntry(f"127.0.0.1:{unused.getsockname()[1]}", "0" * 64)
        refused(gb.EnclaveError, "member 3 of 3: cannot reach", [*entries(guests), absent])


def test_every_member_must_attest(guests, greeted):
    error, members = gb.AttestationError, entries(guests, token=None)
    wrong = ATTESTED | {"measurement": "0" * 96}
    refused(error, "member 1 of 2: .* other software", members, token=TOKEN, **wrong)
    assert greeted == []
    refused(gb.EnclaveError, "token is missing", members, **ATTESTED)
    said = grant(members, token=TOKEN, open=True, **ATTESTED)
    assert "hardware of all 2 enclaves attested" in said
    with guests[1].connect(token=TOKEN) as box:
        assert box.load("table", grant="grant").budget.open


def test_one_enclave_cannot_attest_as_two_members(guests):
    (first,) = entries(guests[:1])
    twin = RosterEntry(first.address.replace("127.0.0.1", "[127.0.0.1]"), "0" * 64, TOKEN)
    refused(gb.AttestationError, "member 2 of 2: .* the roster lists", [first, twin], **ATTESTED)


def test_one_member_without_constant_time_or_evidence_counts_for_all(guests, greeted, monkeypatch):
    sealed, seal = [], granting.seal_grant
    monkeypatch.setattr(granting, "seal_grant", lambda *args: sealed.append(args[1]) or seal(*args))
    workers = ("a" * 64, "b" * 64)
    with Served("serve", command=("-c", WITHOUT_CORE)) as slow:
        members = entries([guests[0], slow, guests[1]])
        refused(gb.AttestationError, "member 2 of 3: .* no evidence", members, **ATTESTED)
        assert slow.address not in greeted
        said = grant(members, reveal_bytes=24, workers=workers)
    assert "One of the 3 enclaves cannot compute in constant time" in said
    assert sealed == [Policy(reveal_bytes=8, workers=workers, allow_timing=True)] * 3
    assert ledger() == [Policy(reveal_bytes=24, workers=workers, allow_timing=True)]


def test_the_command_takes_the_pool_s_fingerprint_or_each_member_s(guests, capsys, monkeypatch):
    fingerprint = write_roster("pool.json", entries(guests, token=None))
    monkeypatch.setenv("GLOVEBOX_TOKEN", TOKEN)
    command = "grant table --key key --roster pool.json"
    each = " ".join(f"--trust-key {server.fingerprint.upper()}" for server in guests)
    for trust in (each, f"--trust-key {fingerprint}"):
        assert main(f"{command} {trust} -o grant".split()) == 0
        assert "trusting 2 enclaves" in capsys.readouterr().out
    assert main(f"{command} {each} -o pool.json".split()) == 1
    assert "also an input" in capsys.readouterr().err
    assert main(f"{command} {each} --enclave {guests[0].address} -o grant".split()) == 2
    with pytest.raises(TypeError, match="either enclave"):
        gb.owner.grant("table", "key", "grant", trust_key=fingerprint)


def test_the_owner_hears_of_parts_that_are_too_small_for_a_number(guests):
    assert "grant at least 16 bytes" in grant(entries(guests), reveal_bytes=15)
    assert "grant at least" not in grant(entries(guests), reveal_bytes=16, again=True)
