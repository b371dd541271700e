"""The dependency floors, and the faults of the versions below them."""

import datetime
import subprocess
import sys
import tomllib

import numpy as np
import openpyxl
import pytest
from packaging.requirements import Requirement
from support import ROOT


@pytest.mark.parametrize(
    ("name", "faulty", "sound"),
    [
        ("numpy", "2.1.1", "2.1.2"),
        ("openpyxl", "3.1.2", "3.1.3"),
        ("threadpoolctl", "3.6.0", "3.7.0"),
    ],
)
def test_a_faulty_version_cannot_be_installed(name, faulty, sound):
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (need.specifier for need in map(Requirement, lines) if need.name == name)
    assert list(allowed.filter([faulty, sound])) == [sound]


def test_a_boolean_scalar_crosses_the_wire(box):
    for value in (True, False):
        assert box.decrypt(box.encrypt(np.bool_(value))) == value
        assert box.decrypt((box.encrypt(np.float32(value)) > 0) & True) == value


def test_counting_threads_starts_no_process():
    code = """
import sys
events = set()
sys.addaudithook(lambda event, _: events.add(event))
import numpy
from glovebox.core.threads import thread_count
thread_count()
print(*events)
"""
    events = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "import" in events
    assert not events & {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}


def test_hours_beyond_a_day_stay_a_duration(owner, tmp_path):
    book = openpyxl.Workbook()
    for value in ("worked", datetime.timedelta(hours=30), datetime.timedelta(hours=50.5)):
        book.active.append([value])
        book.active.cell(book.active.max_row, 1).number_format = "[h]:mm"
    book.save(path := tmp_path / "hours.xlsx")
    assert owner.open(owner.seal(path))["worked"].tolist() == [108_000, 181_800]
