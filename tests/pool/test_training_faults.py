"""Data-parallel steps when members die, messages are tampered with, and memory is short."""

import os
import signal
import threading

import numpy as np
import pytest
from pool_stand_in import ThreadPool
from pool_training import Network, Stride, columns, replica_bytes, trained
from support import eventually

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.rows.member_tables import MemberSource
from glovebox.training.parallel import exchanges, jobs

COLUMNS = columns(98)


@pytest.fixture
def pool(threads):
    """The shared pool, whose hooks a test may set."""
    hooks = threads.threads.before, threads.threads.after
    yield threads
    threads.threads.before, threads.threads.after = hooks


def stage_of(job, args):
    """The step, the stage and the shard."""
    return tuple(args[1:4]) if job is jobs.run_stage else None


def kill_at(pool, moments):
    """Each moment is a rank, a job, and how many of those the member has begun before."""
    begun = {}

    def before(rank, job, args):
        count = begun[rank, job] = begun.get((rank, job), -1) + 1
        if (rank, job, count) in moments:
            pool.kill(rank)

    pool.threads.before = before


def test_deaths_change_no_bit_and_repeat_no_whole_step(box, owner):
    """Three steps, and a last one of 2 rows, which two of the four members sit out."""
    options, data = {"size": 16, "shuffle": True}, columns(50)
    with ThreadPool(4) as pool:
        table, begun = owner.lend(data, pool), []
        undisturbed = trained(pool, table, **options)
        kill_at(pool, {(2, jobs.take_shard, 0), (0, jobs.run_stage, 5), (3, jobs.hand_back, 0)})
        killing = pool.threads.before

        def before(rank, job, args):
            if rank == 1 and (stage := stage_of(job, args)) and stage[1:] == (0, 1):
                begun.append(stage[0])
            killing(rank, job, args)

        pool.threads.before = before
        np.testing.assert_array_equal(trained(pool, table, **options), undisturbed)
        assert sorted(pool.team.lost) == [0, 2, 3]
    assert begun == [0, 1, 1, 2, 0]
    expected = trained(box, owner.lend(data, box), **options)
    np.testing.assert_allclose(undisturbed, expected, 0, 1e-6)


def test_the_lead_may_die_while_it_sends_the_state_or_gets_it_back(owner, monkeypatch):
    with ThreadPool(3) as pool:
        table, deadly = owner.lend(columns(8), pool), ["export_data", "load_data"]
        undisturbed = trained(pool, table, 4)
        connection = runtime_of(pool).session.connection
        send = connection.request

        def request(message):
            if deadly[:1] == [message["type"]]:
                del deadly[0]
                pool.kill(pool.team.alive()[0])
            return send(message)

        monkeypatch.setattr(connection, "request", request)
        np.testing.assert_array_equal(trained(pool, table, 4), undisturbed)
        assert pool.team.alive() == [2]


MOMENTS = [
    (rank, job, count)
    for rank in (0, 1)
    for job, counts in {
        jobs.begin: (0, 1),
        jobs.learn: (0, 1),
        jobs.take_shard: (0, 1),
        jobs.run_stage: range(8),
        jobs.keep_state: (0, 1),
        jobs.hand_back: (0, 1) * rank,
    }.items()
    for count in counts
]


@pytest.mark.skipif("GLOVEBOX_EVERY_DEATH" not in os.environ, reason="a wider sweep")
@pytest.mark.parametrize("moment", MOMENTS, ids=lambda own: f"{own[0]}-{own[1].__name__}-{own[2]}")
def test_a_death_at_any_moment_changes_no_bit(owner, moment):
    with ThreadPool(2) as pool:
        table = owner.lend(COLUMNS, pool)
        undisturbed = trained(pool, table, 32, centred=True)
        kill_at(pool, {moment})
        np.testing.assert_array_equal(trained(pool, table, 32, centred=True), undisturbed)
        assert list(pool.team.lost) == [moment[0]]


def test_a_stalled_lead_and_the_death_of_all_who_hold_the_state(box, owner, monkeypatch):
    """The lead deals out these rows. Sums go by reduce-scatter, as large ones do."""
    monkeypatch.setattr(exchanges, "BYTE_TIME", 1e9)
    data = columns(10)
    with ThreadPool(4, timeout=2) as pool:
        table = owner.lend(data, pool)
        x, y = pool.compute([table["x"] + 0, table["y"] + 0])

        def before(rank, job, args):
            if stage := stage_of(job, args):
                if rank == 0 and stage == (0, 2, 0):
                    pool.pause(0)
                if rank in (1, 2) and args[0].program != programs.setdefault(0, args[0].program):
                    pool.kill(rank)

        pool.threads.before, programs = before, {}
        found = Network(pool).fit(x, y, 8).weights()
        assert sorted(pool.team.lost) == [0, 1, 2]
    np.testing.assert_allclose(found, trained(box, owner.lend(data, box), 8), 0, 1e-6)


def flipped(data, at):
    changed = np.frombuffer(data, np.uint8).copy()
    changed[at] ^= 1
    return changed


def renamed(parcel):
    """Last step's message, with this step's name written into its header."""
    assert b"step 0" in parcel.raw_header
    return parcel._replace(raw_header=parcel.raw_header.replace(b"step 0", b"step 1"))


# In place of shard 1's first message of step 1, from those of this round trip and of the last.
FORGERIES = {
    "an earlier step's": lambda now, before: now[0, 0, 1],
    "an earlier run's": lambda now, before: before[1, 0, 1],
    "another round's": lambda now, before: now[0, 1, 1],
    "another rank's": lambda now, before: now[1, 0, 0],
    "renamed": lambda now, before: renamed(now[0, 0, 1]),
    "another body": lambda now, before: now[1, 0, 1]._replace(pieces=now[0, 0, 1].pieces),
    "altered": lambda now, before: now[1, 0, 1]._replace(
        pieces=[flipped(piece, 20) for piece in now[1, 0, 1].pieces]
    ),
    "cut short": lambda now, before: now[1, 0, 1]._replace(pieces=[]),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_replayed_swapped_or_altered_message_is_refused(pool, owner, forgery):
    table, network = owner.lend(COLUMNS, pool), Network(pool, centred="round" in forgery)
    runs, running, whole = {}, {}, []

    def before(rank, job, args):
        if stage := stage_of(job, args):
            running[rank] = runs.setdefault(args[0].run, {}), stage

    def after(rank, job, result):
        if job is not jobs.run_stage:
            return result
        messages, stage = running[rank]
        messages[stage] = result
        if len(runs) < 2 or stage != (1, 0, 1):
            return result
        eventually(lambda: (1, 0, 0) in messages)
        return FORGERIES[forgery](messages, next(iter(runs.values())))

    pool.threads.before, pool.threads.after = before, after
    observer = Stride(2, lambda done: whole.append(network.weights()))
    with pytest.raises(gb.IntegrityError, match=r"refused, in place of run .* step 1, round 0"):
        network.fit(table["x"], table["y"], 16, observer=observer)
    np.testing.assert_array_equal([network.weights()], whole)
    assert pool.team.alive() == [0, 1]


def test_an_old_result_is_refused(pool, owner):
    table, results = owner.lend(COLUMNS, pool), []

    def after(rank, job, result):
        if job is jobs.hand_back:
            results.append(result)
            return results[0]
        return result

    pool.threads.after = after
    with pytest.raises(gb.IntegrityError, match=r"in place of run .* result"):
        trained(pool, table, 16, observer=Stride(2))


def test_ctrl_c_leaves_a_whole_step_to_go_on_from(pool, owner, ctrl_c):
    table, network, runs = owner.lend(COLUMNS, pool), Network(pool), set()
    x, y, interrupted = table["x"], table["y"], threading.Event()

    def before(rank, job, args):
        if stage_of(job, args) == (1, 1, 1):
            runs.add(args[0].run)
            if len(runs) == 2 and not interrupted.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                assert interrupted.wait(20)

    pool.threads.before = before
    with pytest.raises(KeyboardInterrupt):
        network.fit(x, y, 16, observer=Stride(2))
    interrupted.set()
    np.testing.assert_array_equal(network.weights(), trained(pool, table, 16, steps=2))
    network.fit(x[32:], y[32:], 16)
    np.testing.assert_array_equal(network.weights(), trained(pool, table, 16))


def test_replicas_are_bit_identical_get_the_state_once_and_are_dropped(pool, owner):
    table, sent, compared = owner.lend(COLUMNS, pool), [], []

    def before(rank, job, args):
        if job is jobs.begin and rank == 0:
            sent.append(args[2] is not None)

    def compare(done):
        first, second = pool.team.everywhere(replica_bytes).values()
        compared.append(first == second and len(first) >= 2)

    pool.threads.before = before
    trained(pool, table, 14, observer=Stride(2, compare))
    assert compared == [True] * 4
    assert sent == [True, False, False, False]
    eventually(lambda: not any(seat.state for seat in pool.threads.seats))


@pytest.fixture
def fetches(monkeypatch):
    """The rows of each fetch by a member."""
    found, fetch = [], MemberSource.fetch

    def noting(self, columns, rows):
        found.append(list(rows))
        return fetch(self, columns, rows)

    monkeypatch.setattr(MemberSource, "fetch", noting)
    return found


def test_members_read_their_own_rows_once(pool, owner, fetches):
    table = owner.lend(COLUMNS, pool)
    Network(pool).fit(table["x"][10:18], table["y"][10:18], 4, epochs=2)
    assert sorted(fetches) == [[10, 11, 14, 15], [12, 13, 16, 17]]
    fetches.clear()
    Network(pool).fit(table["x"][10:40], table["y"][10:40], 15, epochs=2, shuffle=True)
    assert fetches == [list(range(10, 40))] * 2


def test_a_streamed_table_and_a_model_too_large_for_a_second_copy(owner, fetches, caplog):
    data, memory = columns(12_000, 64), 8 << 20
    with ThreadPool(1, memory=memory) as box, ThreadPool(2, memory=memory) as pool:
        tables = {side: owner.lend(data, side) for side in (box, pool)}
        found = [trained(*pair, 1500, shuffle=True) for pair in tables.items()]
        np.testing.assert_allclose(*found, 0, 1e-5)
        assert sorted(row for rows in fetches for row in rows) == list(range(12_000))
        found = [
            Network(side, 64, 6_500).fit(table["x"][:12], table["y"][:12], 4).weights()
            for side, table in tables.items()
        ]
    np.testing.assert_array_equal(*found)
    assert "replicas do not fit in memory" in caplog.text


def test_weights_keep_the_warning_of_a_joins_duplicate_keys(pool, owner):
    left = owner.lend({**columns(8), "key": np.arange(8)}, pool)
    right = owner.lend({"key": np.array([0, 0, 1]), "extra": np.ones(3)}, pool)
    with pytest.warns(UserWarning, match="repeats a key"):
        both = left.merge(right, on="key", how="left")
    network = Network(pool).fit(both["x"], both["extra"].astype("f4"), 4)
    assert all(handle.caveats for handle in network.state.handles(network.variables))
