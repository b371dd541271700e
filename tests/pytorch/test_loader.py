import gc

import numpy as np
import pytest
import torch
from streamed import COLUMNS as STREAMED
from streamed import LABEL, ROWS, X
from support import record_requests

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("ignore:These rows are from", "error:The captured")

N = 23
KEPT = np.arange(N) % 3 == 1
COLUMNS = {
    "row": np.arange(N),
    "size": np.where(KEPT, np.arange(N) / 2, np.nan),
    "kind": np.array(["a", "b", "c"])[np.arange(N) // 8],
    "flag": KEPT,
}


@pytest.fixture
def table(box, owner):
    return owner.lend(COLUMNS, box)


def epoch(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("seeded", ["globally", "by generator"])
@pytest.mark.parametrize(("shuffle", "drop_last"), [(False, False), (True, False), (True, True)])
def test_batches_are_those_of_pytorchs_loader(table, shuffle, drop_last, seeded):
    def two_epochs(kind, rows):
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(4) if seeded == "by generator" else None
        loader = kind(rows, 5, shuffle, drop_last=drop_last, generator=generator)
        facts = len(loader), len(loader.dataset), loader.batch_size
        return facts, epoch(loader), epoch(loader), torch.rand(()).item()

    expected = two_epochs(torch.utils.data.DataLoader, torch.arange(N))
    assert two_epochs(gb.torch.DataLoader, table["row"]) == expected


def test_a_batch_has_the_structure_of_the_data_and_the_dtypes_that_losses_want(table, device):
    exact = torch.arange(N, dtype=torch.float64)
    data = {name: table[name] for name in COLUMNS}
    data["plain"] = [np.arange(N, dtype=np.int32), exact, exact.to(device)]
    batch = next(iter(gb.torch.DataLoader(data, batch_size=100, num_workers=4, pin_memory=True)))
    tensors = [*(batch[name] for name in COLUMNS), *batch["plain"]]
    assert {tensor.device for tensor in tensors} == {device}
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
    assert dtypes == ["int64", "float32", "int64", "bool", "int64", "float64", "float64"]
    np.testing.assert_array_equal(batch["size"].cpu(), COLUMNS["size"])
    assert [tensor.tolist() for tensor in batch["plain"]] == [list(range(N))] * 3


def test_a_lookup_that_is_too_small_for_a_batchs_categories_is_refused(table, device):
    codes = next(iter(gb.torch.DataLoader(table["kind"], 4)))
    with pytest.raises(gb.ShapeError, match="3 categories"):
        torch.nn.Embedding(2, 4).to(device)(codes)


def test_writing_to_a_batch_leaves_the_table_alone(table):
    loader = gb.torch.DataLoader([table["row"], table["row"]], N)
    first, second = next(iter(loader))
    first.zero_()
    assert second.tolist() == next(iter(loader))[0].tolist() == list(range(N))


def test_bad_data_and_options_are_refused(table):
    rows = table["row"]
    for error, text, data, options in [
        (gb.UnsupportedError, "found Table", table, {}),
        (gb.UnsupportedError, "none of this data", [np.ones(3)], {}),
        (gb.ShapeError, "one number of rows", [rows, rows[:5]], {}),
        (gb.ShapeError, "at least 1", rows, {"batch_size": 0}),
        (gb.ShapeError, "batch_size", rows, {"batch_size": None}),
        (gb.UnsupportedError, "Use shuffle=True", rows, {"sampler": range(3)}),
        (gb.UnsupportedError, "collate_fn", rows, {"collate_fn": list}),
        (TypeError, "shufle", rows, {"shufle": True}),
    ]:
        with pytest.raises(error, match=text):
            gb.torch.DataLoader(data, **options)


def test_pytorchs_own_loader_works_on_device_tensors(table):
    rows = torch.utils.data.TensorDataset(gb.torch.tensor(table["row"][:6]))
    for kind in torch.utils.data.DataLoader, gb.torch.DataLoader:
        assert [batch.tolist() for (batch,) in kind(rows, 4)] == [[0, 1, 2, 3], [4, 5]]


def test_a_shuffled_filtered_table_gives_its_kept_rows_again_and_again(table):
    kept, count = table[table["flag"]], KEPT.sum()
    loader = gb.torch.DataLoader([kept["row"], kept["size"]], 5, shuffle=True)
    orders = []
    for _ in range(2):
        rows, sizes = (torch.cat(parts).cpu().numpy() for parts in zip(*loader, strict=True))
        assert sorted(rows[:count]) == list(np.flatnonzero(KEPT))
        np.testing.assert_array_equal(rows, np.resize(rows[:count], N))
        np.testing.assert_array_equal(sizes, rows / 2)
        orders.append(list(rows))
    assert orders[0] != orders[1]


def test_predictions_for_a_filtered_table_reach_the_owner_in_row_order(served, remote, owner):
    table = owner.lend(COLUMNS, remote, served)
    kept = table[table["flag"]]
    with pytest.warns(UserWarning, match="counts some rows more than once"):
        loader = gb.torch.DataLoader(kept["size"], 5)
    scores = gb.torch.secret(torch.cat([2 * batch for batch in loader]))
    remote.export(kept.assign(score=scores), path := owner.path())
    np.testing.assert_array_equal(owner.open(path)["score"], np.flatnonzero(KEPT))
    remote.export({"score": scores}, path := owner.path())
    times = np.bincount(owner.open(path)["score"].astype(int), minlength=N)
    assert set(times[KEPT]) == {2, 3}
    assert not times[~KEPT].any()


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_filter_that_keeps_no_row_or_all_shows_nothing_to_the_host(
    box, table, shuffle, monkeypatch
):
    requests, seen, found = record_requests(box, monkeypatch), [], []
    for least in (100, 100, -100):
        kept = table[table["row"] > least]
        requests.clear()
        rows, halves = next(iter(gb.torch.DataLoader([kept["row"], kept["row"] / 2], N, shuffle)))
        found.append((sorted(rows.tolist()), halves.isnan().tolist()))
        seen.append([request["type"] for request in requests])
    assert found[1:] == [([0] * N, [True] * N), (list(range(N)), [False] * N)]
    assert seen[1] == seen[2]


def test_a_streamed_table_is_read_in_bounded_memory_whatever_the_loop_keeps(cramped, small):
    table = cramped.load(small)
    loader = gb.torch.DataLoader([table["x"], table["label"], table["row"]], 500, shuffle=True)
    for _ in range(20):  # Together, these windows would not fit.
        next(iter(loader))
    kept = [(xb.sum(1), yb, rows) for xb, yb, rows in loader]
    joined = [gb.torch.secret(torch.cat(parts)) for parts in zip(*kept, strict=True)]
    found = cramped.exported(small, **dict(zip(("sum", "label", "row"), joined, strict=True)))
    assert sorted(found["row"]) == list(range(ROWS)) != list(found["row"])
    np.testing.assert_array_equal(found["label"], LABEL[found["row"]])
    np.testing.assert_allclose(found["sum"], X.sum(1)[found["row"]], atol=1e-4)


def test_loops_over_a_streamed_table_nest_and_follow_pytorchs_seed(cramped, small):
    table = cramped.load(small)
    loader = gb.torch.DataLoader([table["x"], table["row"]], 500, shuffle=True)
    total = torch.zeros((), device=gb.torch.device(small))
    step, firsts = gb.torch.capture(lambda xb: total.add_(xb[:, 0].sum())), []
    gc.disable()  # What a loop leaves must be freed at once.
    try:
        for index, (xb, _) in enumerate(loader):
            step(xb)
            if index % 20 == 0:
                torch.manual_seed(index // 40)
                firsts.append(gb.torch.secret(next(iter(loader))[1]))
    finally:
        gc.enable()
    found = cramped.exported(small, total=gb.torch.secret(total), firsts=gb.stack(firsts))
    np.testing.assert_allclose(found["total"], X[:, 0].sum(), rtol=1e-4)
    assert list(found["firsts"][0]) == list(found["firsts"][1]) != list(found["firsts"][2])


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_streamed_table_that_is_filtered_gives_each_kept_row_equally_often(
    cramped, small, shuffle
):
    table = cramped.load(small)
    kept, flag = table[table["flag"]], STREAMED["flag"]
    loader = gb.torch.DataLoader([kept["x"][:, 0], kept["row"]], 2000, shuffle)
    parts = zip(*[(2 * xb, rows) for xb, rows in loader], strict=True)
    doubled, rows = (gb.torch.secret(torch.cat(part)) for part in parts)
    found = cramped.exported(small, doubled=doubled, row=rows)
    times = np.bincount(found["row"], minlength=ROWS)
    assert set(times[flag]) == {ROWS // flag.sum(), ROWS // flag.sum() + 1}
    assert not times[~flag].any()
    np.testing.assert_array_equal(found["doubled"], 2 * X[found["row"], 0])
    assert np.array_equal(found["row"][flag], np.flatnonzero(flag)) != shuffle
