"""A table sealed --like another holds that one's statistics, so its grants count for both."""

import hmac
import os
import shutil
from pathlib import Path

import msgpack
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from support import ROOT, people, statistics_of

import glovebox as gb
from glovebox.errors import PolicyError
from glovebox.owner import sealing
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.grant import Policy
from glovebox.sealed.keys import derive
from glovebox.sealed.ledger import Entry, encode_ledger

PRIVATE = {"epsilon": 1, "delta": 1e-5}
BOUND, VOID = "times in 100", "no privacy guarantee"


@pytest.fixture(autouse=True)
def key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("key")


@pytest.fixture
def grant(served):
    def grant(table, key="key", **policy):
        where = {"enclave": served.address, "trust_key": served.fingerprint}
        return gb.owner.grant(table, key, f"{table}.grant", **where, **policy)

    return grant


def seal(name, like=None, columns=None, recorded=True):
    """Unless `recorded`, the table gets a wholly random id, as from an earlier Glovebox."""
    encrypt, key = sealing._encrypt, read_owner_key("key").new_table_key()
    with pytest.MonkeyPatch.context() as patch:
        if not recorded:
            patch.setattr(sealing, "_encrypt", lambda *args: encrypt(*args[:-1], key))
        gb.owner.seal(columns or people(seed=ord(name)), "key", name, like=like)


def table_id(name):
    with open(name, "rb") as stream:
        return read_header(stream).tables[0]


def earlier_ledger(**policies):
    entries = [Entry(table_id(name), Policy(**terms)) for name, terms in policies.items()]
    Path("key.ledger").write_bytes(encode_ledger(entries, read_owner_key("key")))


@pytest.fixture(
    params=["abcsu", "bcs", "abs", "cs", ""], ids=lambda names: f"recorded: {names or 'none'}"
)
def family(request):
    """c is like b, which is like a, as is s. The table u is unrelated."""
    for name, like in {"a": None, "b": "a", "c": "b", "s": "a", "u": None}.items():
        seal(name, like, recorded=name in request.param)


@pytest.mark.usefixtures("family")
@pytest.mark.parametrize("copy", "bc")
class TestAFamily:
    def test_bytes_after_the_origins_epsilon(self, grant, copy):
        grant("a", **PRIVATE)
        before = Path("key.ledger").read_bytes()
        with pytest.raises(PolicyError, match=f"--like.*{table_id('a').hex()}.*--void-guarantee"):
            grant(copy, reveal_bytes=8, again=True)
        assert Path("key.ledger").read_bytes() == before
        assert not Path(f"{copy}.grant").exists()
        assert "bound is now void" in grant(copy, reveal_bytes=8, void_guarantee=True)
        with pytest.raises(PolicyError, match="8 bytes and epsilon 2"):
            grant("a", **PRIVATE, again=True)

    def test_bytes_before_the_origins_epsilon(self, grant, copy):
        assert "count as revealed from that table too" in grant(copy, reveal_bytes=8)
        os.remove(copy)
        with pytest.raises(PolicyError, match=r"8 were granted on tables sealed --like.*--void-"):
            grant("a", **PRIVATE)
        said = grant("a", **PRIVATE, void_guarantee=True)
        assert (VOID in said, BOUND in said) == (True, False)

    def test_an_open_grant_after_the_origins_epsilon(self, grant, copy):
        grant("a", **PRIVATE)
        assert "That table was granted epsilon 1 and delta 1e-05. That bound is now void" in grant(
            copy, open=True
        )

    def test_an_open_grant_before_the_origins_epsilon(self, grant, copy):
        grant(copy, open=True)
        said = grant("a", **PRIVATE)
        assert ("open grant, so the bound is void" in said, BOUND in said) == (True, False)

    def test_bytes_add_up_in_the_origin_alone(self, grant, copy):
        grant("a", reveal_bytes=1)
        grant("u", reveal_bytes=100)
        assert "3 bytes of that table" in grant(copy, reveal_bytes=2)
        said = grant("s", reveal_bytes=4)
        assert ("7 bytes of that table" in said, "earlier budgets" in said) == (True, False)
        with pytest.raises(PolicyError, match=r"7 bytes so far.*--again.*15\. Of the bytes, 6"):
            grant("a", reveal_bytes=8)
        assert "sealed --like it, that makes 15 bytes" in grant("a", reveal_bytes=8, again=True)

    def test_a_copys_own_bound_is_not_voided_by_the_rest(self, grant, copy):
        for other in sorted(set("abcsu") - {copy}):
            grant(other, reveal_bytes=8)
            grant(other, open=True)
        assert BOUND in grant(copy, **PRIVATE)

    def test_epsilons_stay_apart_and_do_not_cover_the_origins_categories(self, grant, copy):
        assert "categories that table has. No epsilon bounds that" in grant(copy, **PRIVATE)
        said = grant("a", **PRIVATE)
        assert "at most 89 times in 100" in said
        assert "categories this table has. No epsilon bounds that" in said
        assert "--like" not in grant("u", **PRIVATE)


def test_eight_bytes_of_a_copy_are_the_origins_mean(grant, remote):
    seal("a", columns={"pay": [10.0, 20.0, 60.0]})
    seal("b", "a", {"pay": [0.0]})
    assert "exact statistics" in grant("b", reveal_bytes=8)
    assert remote.decrypt(statistics_of(remote.load("b", grant="b.grant"))[0, 0]) == 30


def test_the_link_is_in_the_table_and_not_beside_the_key(grant):
    seal("a")
    seal("b", "a")
    assert sorted(os.listdir()) == ["a", "b", "key"]
    os.mkdir("elsewhere")
    moved = shutil.move("key", "elsewhere")
    os.rename("b", "renamed")
    grant("a", moved, **PRIVATE)
    with pytest.raises(PolicyError, match="--like"):
        grant("renamed", moved, reveal_bytes=8)


def test_ids_are_as_specified_and_share_nothing():
    seal("a")
    for name, like in zip("bcd", "aab", strict=True):
        seal(name, like)
    ids, secret = list(map(table_id, "abcd")), read_owner_key("key").secret
    for id in ids:
        cipher = Cipher(algorithms.AES(derive(secret, b"", "origin")), modes.CTR(id[:16]))
        assert cipher.decryptor().update(id[16:]) == bytes(8) + ids[0][:8]
    assert len({id[start : start + 8] for id in ids for start in range(25)}) == 4 * 25


def test_the_ledger_describes_a_table_as_specified(grant):
    seal("a", columns={"x": [1, 3], "k": ["p", "q"]})
    grant("a", open=True)
    key = derive(read_owner_key("key").secret, b"", "column")
    columns = [["x", None, [2.0, 1.0]], ["k", ["p", "q"], [0.0, 0.0]]]
    digests = sorted(hmac.digest(key, msgpack.packb(c), "sha256")[:16] for c in columns)
    policy = {"open": True, "lineage": {"columns": digests, "borrowed": False}}
    assert msgpack.unpackb(Path("key.ledger").read_bytes()[18:-32]) == {
        "grants": [{"table": table_id("a"), "policy": policy}]
    }


@pytest.mark.parametrize(
    "columns",
    [{"x": [1.0, 2.0, 4.0]}, {"x": [0.0, 2.0, 4.0]}, {"k": ["p", "q"]}, {"k": list("pqrs")}],
    ids=["another mean", "another deviation", "a category unused", "a category unseen"],
)
def test_one_column_gives_an_unrecorded_copy_away(grant, columns):
    seal("a", columns={"x": [1.0, 2.0, 3.0], "k": list("pqr")})
    seal("b", "a", columns, recorded=False)
    grant("a", **PRIVATE)
    with pytest.raises(PolicyError, match=table_id("a").hex()):
        grant("b", reveal_bytes=8)


def test_rounding_does_not_make_a_table_a_copy(grant):
    noise = np.random.default_rng(0).normal(size=200_000)
    columns = {
        "time": 1.7e9 + noise,
        "centred": noise - noise.mean(),
        "huge": noise * 1e300,
        "tiny": noise * 1e-300,
        "constant": np.full(len(noise), 0.3),
        "gaps": np.where(noise > 0, np.nan, noise).astype(np.float32),
        "empty": noise * np.nan,
        "flag": noise > 1,
    }
    for name in "ab":
        seal(name, columns=columns, recorded=False)
    grant("a", **PRIVATE)
    assert "--like" not in grant("b", reveal_bytes=8)


def test_a_new_copy_counts_against_an_epsilon_in_an_earlier_ledger(grant):
    seal("a")
    earlier_ledger(a={"epsilon": 1.0, "delta": 1e-5})
    seal("b", "a")
    with pytest.raises(PolicyError, match=table_id("a").hex()):
        grant("b", reveal_bytes=8)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_copy_of_an_unknown_table_may_void_an_epsilon_in_an_earlier_ledger(grant, recorded):
    seal("a", recorded=recorded)
    seal("b", "a", recorded=False)
    earlier_ledger(a={"epsilon": 1.0, "delta": 1e-5})
    with pytest.raises(PolicyError, match=r"did not record whose.*--void-guarantee"):
        grant("b", reveal_bytes=8)
    assert "If it has a privacy guarantee, this grant voids it" in grant("b", open=True)


def test_bytes_in_an_earlier_ledger_are_in_doubt_until_their_table_is_seen(grant):
    seal("a")
    seal("b", "a", recorded=False)
    earlier_ledger(b={"reveal_bytes": 8})
    assert "If one was, this table has no privacy guarantee" in grant("a", **PRIVATE)
    assert "9 bytes of that table" in grant("b", reveal_bytes=1, again=True, void_guarantee=True)


def test_a_table_is_read_once_and_must_be_whole_then(grant):
    seal("a")
    Path("cut").write_bytes(Path("a").read_bytes()[:-1])
    with pytest.raises(gb.IntegrityError, match=r"cut: .*cut short"):
        grant("cut", reveal_bytes=1)
    grant("a", reveal_bytes=1)
    assert "2 bytes in all" in grant("cut", reveal_bytes=1, again=True)


def test_a_stored_table_and_ledger_keep_their_count(grant):
    shutil.copytree(ROOT / "tests/sealed/fixtures/v1", ".", dirs_exist_ok=True)
    gb.owner.seal({"age": [1, 2]}, "owner.key", "b", like="table.sealed")
    assert "73 bytes of that table" in grant("b", "owner.key", reveal_bytes=1)
    assert "75 bytes in all" in grant("table.sealed", "owner.key", reveal_bytes=2, again=True)


def test_a_copy_stored_by_the_first_release_counts_for_its_origin(grant):
    shutil.copytree(ROOT / "tests/sealed/fixtures/v1", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/owner/fixtures/v1", ".", dirs_exist_ok=True)
    opened = gb.owner.open("copy.sealed", "owner.key")
    assert {name: list(cells) for name, cells in opened.items()} == {"pay": [5], "job": ["nurse"]}
    with pytest.raises(PolicyError, match="did not record whose"):
        grant("copy.sealed", "owner.key", reveal_bytes=8)
    said = grant("origin.sealed", "owner.key", **PRIVATE, again=True)
    assert "that makes epsilon 1.5 and delta 1.1e-05" in said
    with pytest.raises(PolicyError, match=table_id("origin.sealed").hex()):
        grant("copy.sealed", "owner.key", reveal_bytes=8)


@pytest.mark.parametrize("policy", [{}, PRIVATE, {"reveal_bytes": 1}, {"open": True}], ids=str)
def test_a_table_of_version_0_1_comes_with_a_warning_about_its_key(grant, policy):
    seal("a", recorded=False)
    seal("b")
    for _ in range(2):
        assert "0.1 sealed this table, and may have granted it" in grant("a", **policy, again=True)
    said = grant("b", **policy).splitlines()
    warnings = [line for line in said if "WARNING" in line]
    assert ["--schema" in line for line in warnings] == [True] * ("epsilon" in policy)


def test_no_bound_is_promised_for_a_table_that_version_0_1_gave_a_budget(grant):
    shutil.copytree(ROOT / "tests/sealed/fixtures/v1", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/owner/fixtures/v1", ".", dirs_exist_ok=True)
    for _ in range(2):
        said = grant("origin.sealed", "owner.key", **PRIVATE, again=True)
        assert ("shows a grant of this table by Glovebox 0.1" in said, BOUND in said) == (
            True,
            False,
        )


def test_several_possible_origins_are_told_apart(grant):
    for name in "ab":
        seal(name, columns={"x": [1.0, 2.0, 3.0]})
        grant(name, **PRIVATE)
    seal("c", "a", {"x": [0.0]}, recorded=False)
    said = grant("c", reveal_bytes=1, void_guarantee=True)
    assert all(f"starts with {table_id(name).hex()[:8]} was granted" in said for name in "ab")


def test_an_epsilon_after_bytes_is_not_told_to_leave_the_bytes_out(grant):
    seal("a")
    grant("a", reveal_bytes=1)
    with pytest.raises(PolicyError, match=r"cannot be taken back\. Pass --void-guarantee"):
        grant("a", **PRIVATE, again=True)


@pytest.mark.parametrize("published", [True, False])
def test_seal_says_when_it_publishes_the_origins_categories(published):
    gb.owner.seal({"k": ["p", "q"]}, "key", "a", publish_categories=published)
    notes = gb.owner.seal({"k": ["p"]}, "key", "b", like="a", publish_categories=True).notes
    assert any("kept them secret" in note for note in notes) != published
