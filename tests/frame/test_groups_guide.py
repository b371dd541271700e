"""The code of docs/groups.md runs, and gives pandas's answers."""

import re

from summarised import assert_same_summary
from support import ROOT

import glovebox as gb


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/groups.md").read_text(), re.DOTALL)
    exec("".join(code), names := {})
    shifts = names["shifts"]
    wanted = {"n": ("pay", "count"), "pay": ("pay", "mean"), "since": ("day", "min")}
    assert_same_summary(names["frame"], shifts.groupby("job").agg(**wanted))
    assert list(gb.owner.open("by_job.sealed", "owner.key")["job"]) == ["clerk", "nurse", "welder"]
    assert_same_summary(names["overview"][["hours", "pay"]], shifts.describe()[["hours", "pay"]])
    assert_same_summary(names["commonest"], shifts.job.value_counts(normalize=True))
    assert_same_summary(names["related"], shifts.corr(numeric_only=True))
    assert_same_summary(names["tails"], shifts[["hours", "pay"]].quantile([0.05, 0.95]))
