from support import ROOT, run_script


def test_the_example_learns_and_finds_the_column_that_is_noise(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    found = run_script(ROOT / "examples" / "boosted_trees.py")["main"]()
    assert found["accuracy"] > 0.88
    assert 10 < found["best round"] < 99
    assert min(found["importances"], key=found["importances"].get) == "branch"
