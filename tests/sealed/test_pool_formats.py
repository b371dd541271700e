"""The roster and a pool's grant file. Every later Glovebox must read these fixtures."""

import hashlib
import json
from pathlib import Path

import msgpack
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

import glovebox as gb
from glovebox.cli.main import main
from glovebox.owner.roster import RosterEntry, read_roster, write_roster
from glovebox.sealed.grant import Policy, open_grant
from glovebox.sealed.pool_grant import parse_pool_grant, read_member_grants

FOLDER = Path(__file__).parent / "fixtures" / "pool1"
ROSTER, GRANT = FOLDER / "pool.json", FOLDER / "pool.grant"
KEYS, TOKEN = ["b" * 64, "a" * 64], "a-token-of-no-value"
MEMBERS = [RosterEntry("127.0.0.1:7000", KEYS[0], TOKEN), RosterEntry("[::1]:7001", KEYS[1])]
FINGERPRINT = hashlib.sha256(f"glovebox-roster/1\n{KEYS[1]}\n{KEYS[0]}\n".encode()).hexdigest()
LINE = b"glovebox-pool-grant/1\n"


def test_the_roster_is_read_and_written_as_specified(tmp_path):
    assert read_roster(ROSTER) == MEMBERS
    assert write_roster(path := tmp_path / "pool.json", MEMBERS) == FINGERPRINT
    assert path.read_bytes() == ROSTER.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    assert write_roster(path, MEMBERS[::-1]) == FINGERPRINT


def test_each_member_opens_its_own_grant_and_no_other():
    data = GRANT.read_bytes()
    listed = msgpack.unpackb(data.removeprefix(LINE))["members"]
    assert [member["key"].hex() for member in listed] == KEYS
    grants, _ = read_member_grants(GRANT, KEYS)
    assert grants == [member["grant"] for member in listed]
    assert read_member_grants(GRANT, KEYS[1:]) == (grants[1:], b"")
    secrets = [X25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2)]
    for grant, secret in zip(grants, secrets, strict=True):
        assert open_grant(grant, secret).policy == Policy(reveal_bytes=32)
    with pytest.raises(gb.IntegrityError, match="another enclave"):
        open_grant(grants[0], secrets[1])


def test_a_pool_refuses_a_grant_that_is_not_its_own(tmp_path):
    with pytest.raises(gb.IntegrityError, match="lacks 1 of this pool's 3 members"):
        read_member_grants(GRANT, [*KEYS, "c" * 64])
    with pytest.raises(gb.IntegrityError, match="This grant is for another pool"):
        read_member_grants(GRANT, ["c" * 64])
    (single := tmp_path / "single").write_bytes(read_member_grants(GRANT, KEYS)[0][0])
    with pytest.raises(gb.IntegrityError, match=r"for one enclave, not for a pool.*--roster"):
        read_member_grants(single, KEYS)
    with pytest.raises(gb.IntegrityError, match="not a grant"):
        read_member_grants(ROSTER, KEYS)


def test_a_damaged_or_later_grant_file_is_refused():
    data = GRANT.read_bytes()
    first = msgpack.unpackb(data.removeprefix(LINE))["members"][0]
    lists = [], [first, first], [first | {"grant": b"glovebox-owner-key/1"}], [first | {"key": b""}]
    damaged = [LINE + msgpack.packb({"members": members}) for members in lists]
    for bad in (*damaged, data + b"\0", *(data[:size] for size in range(len(data)))):
        with pytest.raises(gb.IntegrityError, match="damaged"):
            parse_pool_grant(bad)
    with pytest.raises(gb.UnsupportedError, match="later Glovebox"):
        parse_pool_grant(data.replace(b"/1\n", b"/2\n", 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_roster_may_be_saved_by_any_editor(encoding, tmp_path, capsys):
    text = ROSTER.read_text().replace("\n", "\r\n").replace(KEYS[0], f" {KEYS[0].upper()} ")
    (path := tmp_path / "pool.json").write_bytes(f"\r\n{text}".encode(encoding))
    assert read_roster(path) == MEMBERS
    assert main(["inspect", str(path)]) == 0
    assert FINGERPRINT in capsys.readouterr().out


def with_first(**changes):
    document = json.loads(ROSTER.read_text())
    document["members"][0].update(changes)
    return json.dumps(document)


def listing(members, **more):
    return json.dumps({"format": "glovebox-roster/1", "members": members, **more})


BAD_ROSTERS = {
    "Line 1, character 1, is not valid JSON": "",
    "Check the commas": ROSTER.read_text().replace("}\n  ]", "},\n  ]"),
    "not JSON": "[" * 100_000,
    "may take 1 MiB": " " * (1 << 20) + ROSTER.read_text(),
    "not a roster": '{"fields": []}',
    "'format' twice": '{"format": 1, "format": 2}',
    "this one lists 0": listing([]),
    "this one lists 257": listing([{}] * 257),
    "members must be a list": listing("127.0.0.1:1"),
    "Member 1 must be an object": listing(["127.0.0.1:1"]),
    "has 'measurement'.*owner's flags": listing([], measurement="0" * 64),
    "has 'token_file'": with_first(token_file="owner.key"),
    "Member 1: it may have only": with_first(**{"\x1b[2J": 1}),
    "Member 1: address must be HOST:PORT": with_first(address="[\x1b[2J]:7000"),
    "address must be HOST": with_first(address="127.0.0.1"),
    "address must be a text": with_first(address=7000),
    "key must be the 64 hex digits": with_first(key="b" * 63),
    "token must have 16": with_first(token=f"{TOKEN}\x07"),
    "Members 1 and 2 have the same key": with_first(key=KEYS[1].upper()),
    "Members 1 and 2 have the same address": with_first(address="[::1]:7001"),
}


@pytest.mark.parametrize("words", BAD_ROSTERS)
def test_a_bad_roster_gets_a_printable_message_without_its_token(words, tmp_path):
    (path := tmp_path / "pool.json").write_text(BAD_ROSTERS[words])
    with pytest.raises(gb.IntegrityError, match=f"pool.json: .*{words}") as caught:
        read_roster(path)
    assert str(caught.value).isprintable()
    assert TOKEN not in str(caught.value)


def test_a_later_roster_asks_for_an_upgrade(tmp_path):
    (path := tmp_path / "pool.json").write_text('{"format": "glovebox-roster/2", "new": 1}')
    with pytest.raises(gb.UnsupportedError, match="later Glovebox"):
        read_roster(path)


@pytest.mark.parametrize(("path", "kind"), [(ROSTER, "roster"), (GRANT, "pool grant")])
def test_inspect_shows_the_members_and_no_token(path, kind, capsys):
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("2 enclaves", *KEYS, FINGERPRINT))
    assert main(["inspect", str(path), "--json"]) == 0
    summary = json.loads(as_json := capsys.readouterr().out)
    assert (summary["kind"], summary["fingerprint"]) == (kind, FINGERPRINT)
    assert TOKEN not in text + as_json
