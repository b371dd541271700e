"""Exports, filters and group-bys on a pool give what pandas gives."""

import collections

import numpy as np
import pytest
from pool_scoring import LARGE, are_read_by_members, customers, exported, frame_of, sharding
from pool_stand_in import grant_to
from support import eventually, fill, source_of
from texts import like_bert, saved

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.rows.member_tables import MemberSource
from glovebox.rows.source import Source

HOWS = ["count", "sum", "mean", "min", "max", "std"]


@pytest.fixture(params=[50, LARGE])
def loaded(request, cramped_threads, customers_owner):
    """A resident table of one block, or a streamed one."""
    table = cramped_threads.load(customers_owner.sealed[request.param], key=customers_owner.key)
    return cramped_threads, table, customers(request.param)


@pytest.fixture
def large(cramped_threads, customers_owner):
    return cramped_threads.load(customers_owner.sealed[LARGE], key=customers_owner.key)


def test_group_bys_of_a_filtered_split(loaded):
    pool, table, columns = loaded
    frame = frame_of(columns)
    frame = frame.iloc[np.random.RandomState(1).permutation(len(frame))[: len(frame) // 2]]
    table = table.split(0.5, seed=1)[0]
    with sharding(pool) as begun:
        found = pool.decrypt(table[table["job"] != "cook"].groupby("job")["pay"].agg(HOWS))
    assert are_read_by_members(begun)
    expected = frame[frame["job"] != "cook"].groupby("job")["pay"].agg(HOWS)
    np.testing.assert_allclose(found.loc[expected.index], expected, rtol=1e-9)


def test_an_export_of_a_filtered_table_is_one_file_in_row_order(loaded, customers_owner):
    pool, table, columns = loaded
    keep = (columns["job"] == "nurse") & (columns["age"] > 30)
    kept = table[(table["job"] == "nurse") & (table["age"] > 30)]
    values = {name: kept[name] for name in ("who", "job", "x")}
    with sharding(pool) as begun:
        found = exported(pool, customers_owner, {**values, "z": kept.features(["age"])})
    assert are_read_by_members(begun)
    for name in values:
        np.testing.assert_array_equal(found[name], columns[name][keep])
    expected = pool.decrypt(kept.features(["age"]))
    np.testing.assert_array_equal(found["z"], expected)


@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(7, -5, 3), [3, 3, 0, 49, 20, 3]])
def test_chosen_rows_keep_their_order(loaded, customers_owner, rows):
    pool, table, columns = loaded
    weights = np.arange(len(table), dtype=np.float32)
    with sharding(pool) as begun:
        found = exported(pool, customers_owner, {"y": (table["x"][:, 1] * weights)[rows]})
    assert are_read_by_members(begun)
    np.testing.assert_array_equal(found["y"], (columns["x"][:, 1] * weights)[rows])


def test_sliding_windows_reach_across_the_cuts(loaded, customers_owner):
    pool, table, columns = loaded
    with sharding(pool) as begun:
        found = exported(pool, customers_owner, {"w": gb.sliding_window_view(table["age"], 5)[::2]})
    assert are_read_by_members(begun)
    expected = np.lib.stride_tricks.sliding_window_view(columns["age"], 5)[::2]
    np.testing.assert_array_equal(found["w"], expected)


def test_the_leads_cache_gives_way_to_its_shards(cramped_threads, customers_owner, large):
    cache = runtime_of(cramped_threads).session.column_cache
    cache[source_of(large)] = fill(cramped_threads)
    with sharding(cramped_threads) as begun:
        found = exported(cramped_threads, customers_owner, {"age": large["age"]})
    assert are_read_by_members(begun)
    assert not cache
    np.testing.assert_array_equal(found["age"], customers(LARGE)["age"])


def test_text_opens_as_it_was_sealed(threads, owner, tmp_path):
    notes = ["good film", "", "bad film", "film good good", "bad"]
    sealed = owner.seal(
        {"note": notes}, text="note", tokenizer=saved(like_bert(), tmp_path), max_tokens=4
    )
    table = threads.load(sealed, key=owner.key)
    with sharding(threads) as begun:
        found = exported(threads, owner, {"note": table["note"][::-1]})
    assert are_read_by_members(begun)
    np.testing.assert_array_equal(found["note"], exported(threads, owner, table)["note"][::-1])


def test_counts_and_reductions_of_a_streamed_filter(cramped_threads, large):
    columns = customers(LARGE)
    keep = columns["age"] > columns["age"].mean()
    kept = large[large["age"] > large["age"].mean()]
    wanted = [kept.count(), kept["age"].max(), kept["x"].sum(0), kept["x"].T @ kept["x"]]
    with sharding(cramped_threads) as begun:
        found = cramped_threads.decrypt(wanted)
    assert are_read_by_members(begun)
    x = columns["x"][keep].astype(float)
    for ours, theirs in zip(found, [keep.sum(), 89, x.sum(0), x.T @ x], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_each_member_reads_only_the_blocks_of_its_rows(
    cramped_threads, customers_owner, monkeypatch, shared
):
    pool, reads = cramped_threads, collections.defaultdict(set)
    table = pool.load(customers_owner.sealed[LARGE], key=customers_owner.key, shared=shared)
    ranks = {seat.session: seat.rank for seat in pool.threads.seats}
    read = MemberSource._read

    def counted(source, blocks):
        reads[ranks[source.session]].update(blocks)
        sizes.add(source.header.block_rows)
        return read(source, blocks)

    sizes, own = set(), collections.defaultdict(set)
    monkeypatch.setattr(MemberSource, "_read", counted)
    monkeypatch.setattr(Source, "_read", lambda *_: pytest.fail("the driver read a block"))
    with sharding(pool) as begun:
        assert pool.decrypt(table["age"].sum()) == customers(LARGE)["age"].sum()
    (size,) = sizes
    for rank, shard in begun:
        own[rank].update(row // size for chunk in shard.chunks for row in chunk.reads[0].rows)
    assert reads == own
    assert len(reads) == 3
    # Only a block that a cut runs through is read by two.
    assert sum(map(len, reads.values())) < -(-LARGE // size) + len(begun)


def test_a_joins_count_of_duplicates_reaches_the_owner_through_a_shard(threads, owner, caplog):
    left = threads.load(owner.seal({"k": [1, 2, 3, 1], "a": [1.0, 2, 3, 4]}), key=owner.key)
    right = threads.load(owner.seal({"k": [1, 1, 2], "b": [5.0, 5, 7]}), key=owner.key)
    with pytest.warns(UserWarning, match="1 row"):
        both = left.merge(right, on="k")
    with sharding(threads) as begun:
        results = [
            {"scaled": left["a"] * both["b"].sum()},
            {"sd": both.cov()["b"]},
        ]
        for values in results:
            caplog.clear()
            exported(threads, owner, values)
            assert "1 row repeats a key" in caplog.text
    kinds = {type(chunk).__name__ for _, shard in begun for chunk in shard.chunks}
    assert kinds == {"ChunkRecipe", "Shipment"}


def test_a_shards_result_keeps_its_label_and_spends_no_budget(threads, customers_owner):
    sealed = customers_owner.sealed[50]
    table = threads.load(sealed, grant=grant_to(threads, customers_owner, sealed, reveal_bytes=16))
    with sharding(threads) as begun:
        means = table.groupby("job")["age"].mean()
    assert begun
    assert table.budget.reveal_bytes == 16
    with pytest.raises(gb.PolicyError):
        threads.decrypt(means["age"])


def test_a_table_keeps_its_grant_when_it_is_loaded_again(threads, customers_owner, caplog):
    sealed = customers_owner.sealed[50]
    table = threads.load(sealed, key=customers_owner.key)
    threads.load(sealed, grant=grant_to(threads, customers_owner, sealed))
    with sharding(threads):
        assert threads.decrypt(table.groupby("job").size())["size"].sum() == 50
    assert "has since been loaded again is not sharded" in caplog.text


def test_small_passes_sorts_and_joins_go_to_one_member(threads, owner, caplog, monkeypatch):
    rows = np.arange(1 << 14)
    table = owner.lend({"k": rows, "odd": rows % 2 == 1}, threads)
    monkeypatch.setattr(threads.team, "_noted", set())
    monkeypatch.setattr(threads.team, "map", lambda *_: pytest.fail("a pass was sharded"))
    assert list(threads.decrypt(table.groupby("odd").size())["size"]) == [1 << 13] * 2
    exported(threads, owner, {"next": table["k"] + 1})
    table.merge(table, on="k").sort_values("k")
    for what in ("reduction that is too small to gain", "export that is too small", "sort", "join"):
        assert what in caplog.text


def altered(shipment):
    pieces = [piece.copy() for piece in shipment.parcel.pieces]
    pieces[0][0] ^= 1
    return shipment._replace(parcel=shipment.parcel._replace(pieces=pieces))


@pytest.mark.parametrize("forgery", ["swapped", "replayed", "altered", "renamed"])
def test_a_forged_result_is_refused(threads, owner, forgery):
    table, path, seen = owner.lend({"a": np.arange(40.0)}, threads), owner.path(), {}
    values = {"a": table["a"] + 1}

    def forge(shard, result):
        earlier = seen.setdefault(shard.number, result)
        if shard.number != 3:
            return result
        if forgery == "renamed":
            header = seen[0].parcel.raw_header.replace(b"shard 0", b"shard 3")
            return result._replace(parcel=seen[0].parcel._replace(raw_header=header))
        return {"swapped": seen[0], "replayed": earlier, "altered": altered(result)}[forgery]

    def wait_for_first(rank, shard):
        assert shard.number != 3 or eventually(lambda: 0 in seen)

    if forgery == "replayed":
        with sharding(threads, wait_for_first, forge):
            threads.export(values, owner.path())
    with (
        sharding(threads, wait_for_first, forge),
        pytest.raises(gb.IntegrityError, match="shard 3"),
    ):
        threads.export(values, path)
    assert not path.exists()
    with sharding(threads):
        np.testing.assert_array_equal(exported(threads, owner, values)["a"], np.arange(1, 41))
