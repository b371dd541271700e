"""Starting members, losing them, and ending them."""

import os
import signal

import numpy as np
import pool_jobs as jobs
import psutil
import pytest
from pool_stand_in import lend_to
from support import Served, eventually, people

import glovebox as gb
from glovebox.host import runtime_of

SHARDS = [range(start, start + 20) for start in range(0, 1000, 20)]


def pids_of(members):
    return [pid for member in members for pid in (member.pid, member.actor_pid) if pid]


def test_a_member_is_lost_whichever_of_its_processes_dies_or_stalls(new_pool, owner):
    pool, rows = new_pool(5, timeout=3), people(1000)
    table, members = lend_to(pool, owner, rows, reveal_bytes=5000), pool.members
    doubled = pool.compute(table["age"][:10] * 2)
    signals = {
        0: (members[0].actor_pid, signal.SIGSTOP),
        1: (members[1].pid, signal.SIGKILL),
        2: (members[2].actor_pid, signal.SIGKILL),
        3: (members[3].pid, signal.SIGSTOP),
    }
    team, digest = runtime_of(pool).team, jobs.digest_of(table["age"])
    stalled = team.submit(0, jobs.sum_and_signal, SHARDS[0], digest, 0, signals)
    waiting = team.submit(4, jobs.add_up, [stalled])
    found = list(team.map(jobs.sum_and_signal, SHARDS, digest, 0, signals))
    with pytest.raises(gb.EnclaveError, match=r"member 0 .* actor has been silent for 3 s"):
        team.wait([waiting])
    assert [member.alive for member in pool.members] == [False] * 4 + [True]
    assert table.budget.reveal_bytes == 1000
    assert [jobs.opened(pool, own) for own in found] == [rows["age"][s].sum() for s in SHARDS]
    np.testing.assert_array_equal(pool.decrypt(doubled), 2 * rows["age"][:10])

    os.kill(members[4].pid, signal.SIGKILL)
    with pytest.raises(gb.EnclaveError, match="every member of this pool is lost"):
        pool.decrypt(doubled)
    pool.close()
    assert eventually(lambda: not any(map(jobs.is_running, pids_of(members))))


def test_options_reach_ray_and_the_enclave_and_an_error_ends_only_that_pool(pool, cluster):
    import ray

    def fail():
        with gb.ray.Pool(1, num_cpus=2, memory=64 << 20, resources={"sgx": 2}) as own:
            members.extend(own.members)
            assert psutil.Process(members[0].pid).environ()["OMP_NUM_THREADS"] == "2"
            assert runtime_of(own).team.threads == 2
            assert runtime_of(own).team.everywhere(jobs.memory_limit) == {0: 64 << 20}
            assert eventually(lambda: "sgx" not in ray.available_resources())
            with pytest.raises(gb.EnclaveError, match=r"not placed 1 of .* 0.2 s: .* in use"):
                gb.ray.Pool(1, num_cpus=0, resources={"sgx": 1}, start_timeout=0.2)
            runtime_of(own).team.submit(0, jobs.never_end)
            raise ZeroDivisionError

    members = []
    with pytest.raises(ZeroDivisionError):
        fail()
    assert eventually(lambda: not any(map(jobs.is_running, pids_of(members))), 2)
    assert eventually(lambda: ray.available_resources().get("sgx") == 2)
    assert all(member.alive for member in pool.members)


def test_a_cluster_that_is_too_small_says_what_it_lacks(cluster):
    with pytest.raises(gb.EnclaveError, match=r"need 2 tdx, and Ray has 0\. Ask for fewer"):
        gb.ray.Pool(2, resources={"tdx": 1}, start_timeout=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a number of members"),
        ({"size": 0}, "from 1 to 256"),
        ({"size": 2.0}, "whole number"),
        ({"size": True}, "whole number"),
        ({"size": 1, "memory": "8G"}, "number of bytes"),
        ({"size": 1, "memory": 8}, "number of bytes"),
        ({"size": 1, "max_restarts": 3}, "no option 'max_restarts'"),
        ({"size": 1, "num_cpus": -1}, "Ray refuses .*num_cpus"),
        ({"size": 1, "resources": {"CPU": 1}}, "Ray refuses"),
        ({"size": 1, "start_timeout": 0}, "start_timeout must be"),
        ({"enclaves": []}, "a dict for each"),
        ({"enclaves": ["127.0.0.1:1"]}, "a dict for each"),
        ({"enclaves": [{"address": "127.0.0.1:1", "key": "00"}]}, "no 'key'.*trust_key"),
    ],
)
def test_a_mistaken_option_is_named(cluster, options, message):
    with pytest.raises(gb.ShapeError, match=message):
        gb.ray.Pool(**options)


def test_everything_listens_on_loopback_and_members_need_their_token(pool, owner):
    family = psutil.Process().children(recursive=True)
    sockets = [own for process in family for own in jobs.listening(process)]
    assert {member.address for member in pool.members} <= {f"{ip}:{port}" for ip, port in sockets}
    assert {ip for ip, _ in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    for member in pool.members:
        with pytest.raises(gb.EnclaveError, match="token is missing"):
            gb.Enclave.connect(member.address, trust_key=member.fingerprint)


def test_members_of_a_local_cluster_have_the_drivers_priority(pool):
    assert {psutil.Process(own.pid).nice() for own in pool.members} == {psutil.Process().nice()}


def test_served_enclaves_make_a_pool_and_outlive_it(new_pool, owner, served, tmp_path):
    (token_file := tmp_path / "token").write_text(token := "t" * 32)
    with Served("--token-file", token_file) as guarded:
        first = {"address": served.address, "trust_key": served.fingerprint}
        second = {"address": guarded.address, "trust_key": guarded.fingerprint}
        for enclaves, error, message in [
            ([first, first], gb.ShapeError, "listed twice"),
            ([first, second], gb.EnclaveError, "token is missing"),
            ([first | {"trust_key": guarded.fingerprint}], gb.AttestationError, "key that you"),
        ]:
            with pytest.raises(error, match=message):
                new_pool(enclaves=enclaves)
        pool, sealed = new_pool(enclaves=[first, second | {"token": token}]), owner.seal(people())
        with pytest.raises(gb.PolicyError, match="only for enclaves that the pool has started"):
            pool.load(sealed, key=owner.key)
        fingerprint = pool.write_roster(roster := owner.path())
        assert token not in roster.read_text()
        trust = {"roster": roster, "trust_key": fingerprint, "token": token}
        gb.owner.grant(sealed, owner.key, grant := owner.path(), open=True, **trust)
        digest = jobs.digest_of(pool.load(sealed, grant=grant)["age"])
        sums = runtime_of(pool).team.everywhere(jobs.sum_rows, range(40), digest, 0)
        assert [jobs.opened(pool, own) for own in sums.values()] == [people()["age"].sum()] * 2
        pool.close()
        with pytest.raises(gb.EnclaveError, match="this Pool is closed"):
            pool.encrypt(1.0)
        with guarded.connect(token=token) as box:
            assert box.decrypt(box.encrypt(1.0)) == 1
