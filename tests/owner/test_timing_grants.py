"""What `grant` says and records when the enclave's time may depend on cells."""

import pytest
from support import Served

import glovebox as gb
from glovebox.cli.main import main

PRIVATE = {"epsilon": 1, "delta": 1e-5}
READABLE, CONDITIONAL = "can read the whole table", "only for a host that does not time"
WITHOUT_CORE = (
    "import runpy, sys; sys.modules['glovebox._native'] = None; "
    "runpy.run_module('glovebox', run_name='__main__')"
)


@pytest.fixture
def grant(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("key")
    gb.owner.seal({"x": [1.0, 2.0]}, "key", "table")

    def grant(table="table", server=served, **policy):
        where = {"enclave": server.address, "trust_key": server.fingerprint}
        return gb.owner.grant(table, "key", "grant", **where, **policy)

    return grant


def test_the_flag_says_what_it_gives_away(grant, served, capsys):
    assert READABLE not in grant()
    where = f"--enclave {served.address} --trust-key {served.fingerprint}"
    assert main(f"grant table --key key {where} --allow-timing -o grant".split()) == 0
    assert READABLE in capsys.readouterr().out


def test_a_grant_that_rests_on_constant_time_names_its_limit(grant):
    limit = "some processors' speed varies"
    assert limit in grant()
    assert limit in grant(**PRIVATE)
    assert limit not in grant(allow_timing=True)
    assert limit not in grant(open=True)


def test_it_is_no_budget_but_every_later_epsilon_recalls_it(grant):
    grant(allow_timing=True)
    said = grant(**PRIVATE)
    assert CONDITIONAL in said
    assert READABLE not in said
    first, *rest = grant(allow_timing=True).splitlines()
    assert READABLE in first
    assert any("epsilon 1" in line and CONDITIONAL in line for line in rest)


def test_it_counts_for_the_table_whose_statistics_it_exposes(grant):
    gb.owner.seal({"x": [3.0]}, "key", "copy", like="table")
    assert CONDITIONAL not in grant(**PRIVATE)
    assert "timing can reveal them too" in grant("copy", allow_timing=True)
    assert CONDITIONAL in grant(**PRIVATE, again=True)


def test_an_enclave_without_the_core_does_not_weaken_a_grant_in_silence(grant):
    with Served("serve", command=("-c", WITHOUT_CORE)) as server:
        said = grant(server=server)
        assert "constant time" not in grant(server=server, open=True)
        gb.owner.seal({"x": [1.0]}, "key", "other")
        grant("other", server)
    assert READABLE in said
    assert "cannot compute in constant time" in said
    assert CONDITIONAL in grant("other", **PRIVATE)


def test_only_a_boolean_allows_timing(grant):
    with pytest.raises(TypeError, match="allow_timing"):
        grant(allow_timing="no")
