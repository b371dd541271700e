"""`open` writes a large file without holding it, and writes what it would for a small one."""

import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

import glovebox as gb
from glovebox.cli import open as command
from glovebox.cli.main import main
from glovebox.owner import opening, writing
from glovebox.owner.statistics import Moments

RANDOM = np.random.default_rng(0)
COLUMNS = {
    "x": RANDOM.random((9000, 20)),
    "flag": RANDOM.random(9000) < 0.5,
    "job": np.resize(["nurse", "=clerk", ""], 9000),
}


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(command, "_IN_MEMORY_BYTES", 0)
    for module in opening, writing:
        monkeypatch.setattr(module, "BATCH_BYTES", 300_000)


@pytest.fixture(params=["table", "result"])
def sealed(request, owner, box):
    path = owner.seal(COLUMNS)
    if request.param == "result":
        table = box.load(path, key=owner.key)
        box.export({name: table[name] for name in table}, path := owner.path())
    return path


def contents(path):
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return {name: array.tolist() for name, array in arrays.items()}
    return pq.read_table(path) if path.suffix == ".parquet" else path.read_bytes()


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npz"])
def test_the_output_is_the_same(owner, sealed, tmp_path, request, suffix):
    expected = gb.owner.open(sealed, owner.key, first := tmp_path / f"first{suffix}")
    request.getfixturevalue("large")
    found = opening.convert(sealed, owner.key, second := tmp_path / f"second{suffix}")
    assert contents(first) == contents(second)
    described = [[(n, x.shape, x.dtype) for n, x in own.items()] for own in (found, expected)]
    assert described[0] == described[1]


@pytest.mark.usefixtures("large")
def test_any_damage_leaves_no_output(owner, sealed, tmp_path):
    data, output = sealed.read_bytes(), tmp_path / "out.npz"
    places = 2000, len(data) // 2, len(data) - 1
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in places]
    for damaged in data[:-1], data + b"0", *flipped:
        sealed.write_bytes(damaged)
        with pytest.raises(gb.IntegrityError):
            opening.convert(sealed, owner.key, output)
        assert not output.exists()


@pytest.mark.usefixtures("large")
def test_neither_seal_nor_the_open_command_holds_the_file(owner, tmp_path):
    x = np.ones((48_000, 128))
    tracemalloc.start()
    try:
        sealed = owner.seal({"x": x})
        main(["open", str(sealed), "--key", str(owner.key), "-o", str(tmp_path / "x.npz")])
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()
    assert (tmp_path / "x.npz").stat().st_size > x.nbytes


@pytest.mark.parametrize("first", [1e6, 1e6 + 3, 0])
def test_statistics_of_many_values_match_numpy(first):
    values = RANDOM.normal(1e6, 1, 200_001)
    values[0], values[-5] = first, np.nan
    (moments := Moments()).add(values)
    expected = np.nanmean(values), np.nanstd(values)
    assert (moments.mean, moments.std) == pytest.approx(expected, rel=1e-11)
