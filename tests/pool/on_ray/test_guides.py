"""The guides to pools, Ray Tune and a real cluster. They run if GLOVEBOX_RAY_GUIDES is set."""

import json
import os
import re

import pytest
from support import ROOT, Served, people, run_script

import glovebox as gb
from glovebox.cli.main import main

pytestmark = pytest.mark.skipif(
    not os.environ.get("GLOVEBOX_RAY_GUIDES"), reason="slow: set GLOVEBOX_RAY_GUIDES=1"
)


def test_the_first_example_of_the_guide_to_pools_runs(cluster, tmp_path, monkeypatch):
    import keras

    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("owner.key")
    gb.owner.seal(people(), "owner.key", "census.sealed")
    model = keras.Sequential([keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    guide = (ROOT / "docs" / "ray.md").read_text()
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], {"model": model})
    assert gb.owner.open("scores.sealed", "owner.key")["score"].shape == (40, 1)


def test_trials_spend_the_one_budget_and_the_pool_restores_the_best(cluster):
    losses, best, left = run_script(ROOT / "examples" / "ray_tune.py")["main"]()
    assert len(losses) == 4
    assert best == pytest.approx(min(losses), rel=1e-5)
    assert best < 0.5
    assert left == 56 - 4 * (4 * 3 + 1)


def test_served_members_keep_their_grant_for_a_later_pool(cluster, owner, capsys):
    sealed, roster, grant = owner.seal(people()), owner.path(), owner.path()
    (token := owner.path()).write_text("a-token-of-no-value\n")
    with Served("--token-file", token) as first, Served("--token-file", token) as second:
        enclaves = [
            {"address": own.address, "trust_key": own.fingerprint, "token": token.read_text()}
            for own in (first, second)
        ]
        with gb.ray.Pool(enclaves=enclaves) as pool:
            pool.write_roster(roster)
            assert "token" not in roster.read_text()
            assert main(["inspect", str(roster), "--json"]) == 0
            fingerprint = json.loads(capsys.readouterr().out)["fingerprint"]
            command = f"grant {sealed} --key {owner.key} --roster {roster} --reveal-bytes 16"
            flags = f"--trust-key {fingerprint} --token-file {token} -o {grant}"
            assert main(f"{command} {flags}".split()) == 0
            assert pool.decrypt(pool.load(sealed, grant=grant)["age"][0]) == people()["age"][0]
        with gb.ray.Pool(enclaves=enclaves) as pool:
            table = pool.load(sealed, grant=grant)
            assert pool.decrypt(table["age"][1]) == people()["age"][1]
            with pytest.raises(gb.PolicyError):
                pool.decrypt(table["age"][2])
