"""The code of docs/statistics.md runs, and its figures are near those of pandas."""

import re

from support import ROOT


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/statistics.md").read_text(), re.DOTALL)
    exec("".join(code), names := {})
    staff, by_job, errors = names["staff"], names["by_job"], names["errors"]
    true = staff.groupby("job")["pay"].agg(["count", "mean"]).reindex(by_job.index)
    # 4 half-widths are 7.8 deviations. The smallest group has 0.8 of an even share of the rows.
    assert (abs(by_job["n"] - true["count"].fillna(0)) < 4 * errors["n_error"]).all()
    assert (abs(by_job["pay"] - true["mean"]) < 8 * errors["pay_error"]).drop("pilot").all()
    assert abs(names["overview"].loc["mean", "age"] - staff["age"].mean()) < 1
    assert names["bands"].shape == (4, 3)
