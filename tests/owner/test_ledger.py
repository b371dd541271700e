import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from glovebox import owner
from glovebox.client import connection
from glovebox.errors import IntegrityError, PolicyError, ShapeError, UnsupportedError
from glovebox.sealed.files import read_owner_key
from glovebox.sealed.ledger import parse_ledger
from glovebox.wire.handshake import EnclaveWelcome

LEDGER = Path("owner.key.ledger")
WELCOME = EnclaveWelcome(X25519PrivateKey.generate().public_key().public_bytes_raw(), True)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(connection, "welcome", lambda *_, **__: WELCOME)
    owner.keygen("owner.key")
    for name in ("a", "b"):
        owner.seal({"x": [1, 2, 3]}, "owner.key", name)


def grant(table="a", key="owner.key", output="grant", **policy):
    return owner.grant(table, key, output, enclave="127.0.0.1:1", trust_key="key", **policy)


def budgets():
    entries = parse_ledger(LEDGER.read_bytes(), read_owner_key("owner.key"))
    return [entry.policy.reveal_bytes for entry in entries]


def test_each_table_has_its_own_total():
    grant(reveal_bytes=8)
    grant(reveal_bytes=4, again=True)
    assert "earlier" not in grant("b", reveal_bytes=100)
    with pytest.raises(PolicyError, match=r"12 bytes so far.*--again.*13"):
        grant(reveal_bytes=1)
    grant()
    assert budgets() == [8, 4, 100]
    assert LEDGER.stat().st_mode & 0o777 == 0o600


def test_a_link_to_the_key_shares_its_ledger():
    grant(reveal_bytes=8)
    Path("link").symlink_to("owner.key")
    with pytest.raises(PolicyError):
        grant(key="link", reveal_bytes=8)


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda data: b"", IntegrityError),
        (lambda data: data[:-1], IntegrityError),
        (lambda data: data.replace(b"bytes\x08", b"bytes\x00"), IntegrityError),
        (lambda data: data.replace(b"/1\n", b"/2\n"), UnsupportedError),
    ],
)
def test_a_ledger_that_cannot_be_read_is_kept_and_stops_budgets(damage, error):
    grant(reveal_bytes=8)
    LEDGER.write_bytes(damaged := damage(LEDGER.read_bytes()))
    with pytest.raises(error, match=r"owner\.key\.ledger: "):
        grant(output="second", reveal_bytes=8, again=True)
    assert LEDGER.read_bytes() == damaged
    assert not Path("second").exists()


def test_a_broken_link_is_not_an_empty_ledger():
    LEDGER.symlink_to("unmounted")
    with pytest.raises(FileNotFoundError):
        grant(reveal_bytes=8)


@pytest.mark.parametrize(("again", "granted"), [(False, 1), (True, 6)])
def test_racing_grants_are_all_counted(monkeypatch, again, granted):
    together = threading.Barrier(6, timeout=30)
    monkeypatch.setattr(connection, "welcome", lambda *_, **__: (together.wait(), WELCOME)[1])
    with ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(grant, output=f"g{n}", reveal_bytes=8, again=again) for n in range(6)]
    assert sum(isinstance(run.exception(), PolicyError) for run in runs) == 6 - granted
    assert budgets() == [8] * granted
    assert len(list(Path().glob("g?"))) == granted


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        ({"reveal_bytes": True}, TypeError),
        ({"reveal_bytes": 8.0}, TypeError),
        ({"reveal_bytes": 8, "again": "no"}, TypeError),
        ({"reveal_bytes": 2**63}, ShapeError),
        ({"reveal_bytes": 8, "open": True}, ShapeError),
    ],
)
def test_a_bad_policy_is_refused(policy, error):
    with pytest.raises(error):
        grant(**policy)
    assert not LEDGER.exists()


def test_privacy_budgets_add_up():
    said = grant(epsilon=1, delta=1e-5)
    assert "epsilon 1 and delta 1e-05" in said
    assert "at most 89 times in 100" in said
    with pytest.raises(PolicyError, match=r"epsilon 1 and .* so far.*--again.*epsilon 1\.5 and"):
        grant(epsilon=0.5, delta=1e-6)
    assert "epsilon 1.5 and delta 1.1e-05" in grant(epsilon=0.5, delta=1e-6, again=True)
    assert "large for 3 rows" in grant("b", epsilon=1, delta=0.4)


@pytest.mark.parametrize("earlier", [None, {"reveal_bytes": 8}, {"epsilon": 1, "delta": 1e-5}])
def test_epsilon_and_revealed_bytes_meet_only_if_the_owner_voids_the_guarantee(earlier):
    both = {"reveal_bytes": 8, "epsilon": 1, "delta": 1e-5}
    if earlier:
        grant(**earlier)
    new = {name: value for name, value in both.items() if name not in (earlier or {})}
    with pytest.raises(PolicyError, match="--void-guarantee"):
        grant(**new, again=True, output="refused")
    assert not Path("refused").exists()
    assert "no privacy guarantee" in grant(**new, again=True, void_guarantee=True)


@pytest.mark.parametrize(
    "terms",
    [
        {"epsilon": 1},
        {"delta": 1e-5},
        {"epsilon": 0, "delta": 1e-5},
        {"epsilon": float("nan"), "delta": 1e-5},
        {"epsilon": 1, "delta": 1},
        {"epsilon": 1, "delta": 1e-5, "open": True},
    ],
)
def test_a_bad_privacy_budget_is_refused(terms):
    with pytest.raises(ShapeError, match=r"--epsilon|--delta"):
        grant(**terms)
    assert not LEDGER.exists()


PRIVATE = {"epsilon": 1, "delta": 1e-5}


def test_an_open_grant_voids_an_earlier_bound():
    grant(**PRIVATE)
    assert "epsilon 1 and delta 1e-05. That bound is now void" in grant(open=True)
    entries = parse_ledger(LEDGER.read_bytes(), read_owner_key("owner.key"))
    assert [entry.policy.open for entry in entries] == [False, True]
    assert "bound is void" in grant(**PRIVATE, again=True)


def test_no_bound_is_promised_after_an_open_grant():
    assert "void" not in grant(open=True) + grant(open=True)
    said = grant(**PRIVATE)
    assert "open grant, so the bound is void" in said
    assert "times in 100" not in said
    assert "times in 100" in grant("b", **PRIVATE)


def test_an_open_grant_is_not_a_budget():
    grant(open=True)
    assert "open grant, whose holder has no such limit" in grant(reveal_bytes=8)
    grant(open=True)
    with pytest.raises(PolicyError, match="8 bytes so far"):
        grant(reveal_bytes=8)


@pytest.mark.parametrize("obstacle", [LEDGER.touch, Path(f"{LEDGER}.lock").mkdir])
def test_an_open_grant_that_the_ledger_cannot_take_says_so(obstacle):
    obstacle()
    said = grant(open=True)
    assert "WARNING: this grant is not in the ledger" in said
    assert str(LEDGER) in said
    assert Path("grant").exists()


@pytest.mark.parametrize(
    ("epsilons", "total"),
    [
        ([0.1] * 10, "1"),
        ([0.1, 0.2], "0.3"),
        ([1, 1e-7], "1.0000001"),
        ([1e-20, 1], "1"),
        ([np.float32(0.7), np.float32(0.1)], "0.8"),
    ],
)
def test_epsilons_add_up_as_they_were_written(epsilons, total):
    *_, said = (grant(epsilon=epsilon, delta=1e-9, again=True) for epsilon in epsilons)
    assert f"that makes epsilon {total} and" in said


@pytest.mark.parametrize("parts", [3, 5, 7, 11])
def test_equal_parts_make_the_whole(parts):
    part = {"epsilon": 1 / parts, "delta": 1e-5 / parts}
    for _ in range(parts - 1):
        grant(**part, again=True)
    with pytest.raises(PolicyError, match=r"--again .* total to epsilon 1 and delta 1e-05\.$"):
        grant(**part)
    assert "that makes epsilon 1 and delta 1e-05.\n" in grant(**part, again=True)


def test_deltas_add_up_as_they_were_written():
    owner.seal({"x": np.arange(10)}, "owner.key", "ten")
    said = [grant("ten", epsilon=1, delta=0.01, again=True) for _ in range(10)]
    assert ["is large" in words for words in said] == [False] * 9 + [True]
    assert "A delta of 0.1 is large" in said[-1]


def test_a_total_beyond_any_float_promises_nothing():
    grant(epsilon=1e308, delta=0.9)
    assert "at most 100 times in 100" in grant(epsilon=1e308, delta=0.9, again=True)
