"""Loading a table into a pool, and jobs on its members."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pool_jobs as jobs
import pytest
from pool_stand_in import ThreadPool, grant_to
from support import people

import glovebox as gb
from glovebox.client.parcels import unseal
from glovebox.client.seat import MemberLostError
from glovebox.host import runtime_of
from glovebox.owner.roster import read_roster
from glovebox.pooling.tables import SealedFile, find_file
from glovebox.sealed.files import read_header
from glovebox.sealed.offsets import block_span

SHARDS = [range(start, start + 50) for start in range(0, 1000, 50)]


def test_a_member_reads_no_row_to_load_a_table_and_then_only_its_blocks(
    threads, owner, monkeypatch
):
    spans, read = [], SealedFile.read
    monkeypatch.setattr(SealedFile, "read", lambda file, own: spans.extend(own) or read(file, own))
    x = np.arange(600_000, dtype="i8")
    table = threads.load(sealed := owner.seal({"x": x}), key=owner.key)
    assert spans == []
    with sealed.open("rb") as stream:
        header = read_header(stream)
    assert header.blocks > 2
    rows = range(header.block_rows, header.block_rows + 10)
    ticket = threads.team.submit(1, jobs.sum_rows, rows, jobs.digest_of(table["x"]), 0)
    assert jobs.opened(threads, threads.team.result(ticket)) == x[rows].sum()
    assert spans == [block_span(header, 1)]


def test_a_member_refuses_a_block_that_was_altered_after_loading(threads, owner):
    table = threads.load(sealed := owner.seal({"x": np.arange(100)}), key=owner.key)
    data = bytearray(sealed.read_bytes())
    data[-200] ^= 1
    with sealed.open("r+b") as file:
        file.write(data)
    ticket = threads.team.submit(1, jobs.sum_rows, range(100), jobs.digest_of(table["x"]), 0)
    with pytest.raises(gb.IntegrityError, match="has changed since it was read"):
        threads.team.wait([ticket])
    assert threads.team.alive() == [0, 1]


def test_another_file_at_the_same_path_is_not_taken_for_the_table(owner, tmp_path):
    sealed, other = owner.seal(people()), owner.seal(people())
    with sealed.open("rb") as stream:
        same = read_header(stream).raw, sealed.stat().st_size
    os.mkfifo(pipe := tmp_path / "pipe")
    assert find_file(str(sealed), *same)
    for path in other, pipe, tmp_path, tmp_path / "absent":
        assert find_file(str(path), *same) is None


def test_what_cannot_be_loaded_is_refused_and_spoils_nothing(threads, owner, served, tmp_path):
    sealed, other = owner.seal(rows := people()), owner.seal(people(seed=1))
    grant = grant_to(threads, owner, sealed, open=True)
    table = threads.load(sealed, grant=grant)
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, given, error, message in [
        (sealed, {}, gb.PolicyError, "either grant="),
        (sealed, {"grant": owner.grant(sealed, served)}, gb.IntegrityError, "for one enclave"),
        (sealed, {"grant": owner.key}, gb.IntegrityError, "not a grant"),
        (other, {"grant": grant}, gb.IntegrityError, "for another table"),
        (pipe, {"key": owner.key}, gb.TableError, "not a regular file"),
        (tmp_path / "absent", {"key": owner.key}, FileNotFoundError, "absent"),
    ]:
        with pytest.raises(error, match=message):
            threads.load(path, **given)
    with ThreadPool(1) as stranger, pytest.raises(gb.IntegrityError, match="for another pool"):
        stranger.load(sealed, grant=grant)
    parcels = threads.team.everywhere(jobs.sum_rows, range(40), jobs.digest_of(table["age"]), 0)
    assert [jobs.opened(threads, own) for own in parcels.values()] == [rows["age"].sum()] * 2


def test_a_parcel_keeps_each_label_and_cannot_be_altered(threads, owner):
    sealed = owner.seal(people())
    table = threads.load(sealed, grant=grant_to(threads, owner, sealed))
    runtime = runtime_of(threads)
    age, plain = runtime.handles([table["age"] + 1, threads.encrypt(np.arange(3))])
    for values in {"age": age, "plain": plain}, {"plain": plain}:
        back = unseal(runtime.session, parcel := threads.team.seal(runtime, values))
        assert {name: back[name].free for name in back} == {n: n == "plain" for n in values}
        assert list(threads.decrypt(runtime.stored(back["plain"]))) == [0, 1, 2]
        with pytest.raises(gb.IntegrityError):
            unseal(runtime.session, parcel._replace(pieces=[own ^ 1 for own in parcel.pieces]))


def test_shards_go_to_the_others_as_members_die(owner, caplog):
    rows = people(1000)
    with ThreadPool(3) as pool:
        table = pool.load(owner.seal(rows), key=owner.key)
        pids = [member.pid for member in pool.members]
        signals = {0: (pids[0], signal.SIGKILL), 2: (pids[2], signal.SIGKILL)}
        digest, team = jobs.digest_of(table["age"]), pool.team
        found = team.map(jobs.sum_and_signal, SHARDS, digest, 0, signals)
        assert [jobs.opened(pool, own) for own in list(found)] == [
            rows["age"][shard].sum() for shard in SHARDS
        ]
        assert [member.alive for member in pool.members] == [False, True, False]
        assert repr(pool) == "Pool(3 members, 2 lost)"
        assert "member 2 of the pool is lost" in caplog.text

        with pytest.raises(MemberLostError, match="member 0"):
            list(team.map(jobs.echo, [team.submit(0, jobs.rank_of)]))
        pool.kill(1)
        scores = team.map(jobs.sum_rows, SHARDS, digest, 0)
        for use in lambda: list(scores), lambda: pool.decrypt(table["age"]):
            with pytest.raises(gb.EnclaveError, match=r"every member .* member 2: .* new Pool"):
                use()


def test_a_roster_leaves_out_a_member_that_stalled_while_it_was_idle(owner):
    with ThreadPool(2, timeout=1) as pool:
        pool.pause(1)
        pool.write_roster(roster := owner.path())
        assert [entry.key for entry in read_roster(roster)] == [pool.members[0].fingerprint]


def test_an_error_in_a_scope_cancels_its_own_jobs_that_have_not_started(threads, monkeypatch):
    started, go, team = [], threading.Event(), threads.team

    def before(rank, job, args):
        go.wait()
        started.append(job)

    def abandon():
        with team.scope() as name:
            for value in range(10):
                team.submit(0, jobs.remember, name, value)
            raise KeyboardInterrupt

    monkeypatch.setattr(threads.threads, "before", before)
    earlier = [team.submit(0, jobs.echo, value) for value in range(3)]
    with pytest.raises(KeyboardInterrupt):
        abandon()
    go.set()
    assert list(map(team.result, earlier)) == [0, 1, 2]
    team.everywhere(jobs.rank_of)
    assert jobs.remember not in started


def test_only_gb_ray_needs_ray_and_it_names_the_extra():
    code = """
import sys
import glovebox as gb, glovebox.cli.main, glovebox.pooling.pooled, glovebox.training.epochs
gb.Enclave, gb.owner
assert "ray" not in sys.modules
sys.modules["ray"] = None
gb.ray
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.endswith('gb.ray needs Ray. Install it with: pip install "glovebox-ml[ray]"\n')
