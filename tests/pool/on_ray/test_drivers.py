"""A user's whole program: what it starts, what it changes, and what is left when it ends."""

import json
import os
import signal
import subprocess
import sys

import pool_jobs as jobs
import psutil
import pytest
from support import ROOT, eventually

from glovebox.host import runtime_of

# The cases that start further clusters take some 6 s each.
WIDER = pytest.mark.skipif("GLOVEBOX_RAY_SWEEP" not in os.environ, reason="set GLOVEBOX_RAY_SWEEP")

DRIVER = """
import json, os, signal, sys, threading
import numpy, pool_jobs as jobs, psutil, ray
import glovebox as gb
from glovebox.host import runtime_of

signal.signal(signal.SIGINT, signal.default_int_handler)
before = dict(os.environ), signal.getsignal(signal.SIGTERM)

def hold(pool):
    team = runtime_of(pool).team
    assert os.environ["HOME"] == before[0]["HOME"]
    pids = [process.pid for process in psutil.Process().children(recursive=True)]
    pids += [pid for member in pool.members for pid in (member.pid, member.actor_pid)]
    seen = team.result(team.submit(0, jobs.environment))
    report = {"pids": pids, "environment": seen, "enclave": pool.members[0].pid}
    print(json.dumps(report), flush=True)
    team.wait([team.submit(0, jobs.never_end)])
"""
IN_A_BLOCK = """
try:
    with gb.ray.Pool(1) as pool:
        hold(pool)
finally:
    print(before == (dict(os.environ), signal.getsignal(signal.SIGTERM)), ray.is_initialized())
"""
NEVER_CLOSED = """
made = []
thread = threading.Thread(target=lambda: made.append(gb.ray.Pool(1)))
thread.start(), thread.join()
hold(made[0])
"""
TWO_CLUSTERS = """
with gb.ray.Pool(1) as first:
    second = gb.ray.Pool(1)
assert second.decrypt(second.encrypt(1.0)) == 1
try:
    gb.ray.Pool(2, num_cpus=1000)
except gb.EnclaveError as error:
    assert "local Ray cluster cannot place" in str(error)
ray.shutdown()
assert not any(member.alive for member in second.members)
second.close()
assert not ray.is_initialized()
hold(gb.ray.Pool(1))
"""


@pytest.fixture
def drive(cluster, tmp_path):
    """Starts a program in a session of its own, as from a terminal, with an empty home."""
    started = []

    def start(code, **variables):
        variables = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT / "tests"), **variables}
        driver = subprocess.Popen(
            [sys.executable, "-c", DRIVER + code],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(driver)
        line = driver.stdout.readline()
        assert line, driver.stderr.read()
        return driver, json.loads(line)

    yield start
    for driver in started:
        with driver:
            driver.kill()


def running(report):
    return [psutil.Process(pid).cmdline() for pid in report["pids"] if jobs.is_running(pid)]


def test_ctrl_c_ends_the_cluster_that_a_pool_started_and_no_other(drive, pool, tmp_path):
    driver, report = drive(IN_A_BLOCK)
    seen = report["environment"]
    assert seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == seen["RAY_USAGE_STATS_ENABLED"] == "0"
    with open(f"{seen['HOME']}/ray_bootstrap_config.yaml") as file:
        assert file.read().strip() == "{}"
    assert len(running(report)) > 4
    os.killpg(driver.pid, signal.SIGINT)
    said, errors = driver.communicate()
    assert errors.endswith("KeyboardInterrupt\n")
    assert said == "True False\n"
    assert eventually(lambda: not running(report), 5), running(report)
    assert not os.path.exists(seen["HOME"])
    assert list(tmp_path.iterdir()) == []
    assert all(member.alive for member in pool.members)


def test_a_killed_driver_leaves_no_member_on_the_cluster_that_it_joined(drive, pool):
    import ray

    own = runtime_of(pool).team.everywhere(jobs.environment)[0]
    names = "HOME", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"
    address = ray.get_runtime_context().gcs_address
    driver, report = drive(IN_A_BLOCK, RAY_ADDRESS=address, **{name: own[name] for name in names})
    assert len(running(report)) == 2
    os.kill(report["enclave"], signal.SIGSTOP)
    driver.kill()
    assert eventually(lambda: not running(report)), running(report)
    assert all(member.alive for member in pool.members)


@WIDER
@pytest.mark.parametrize(
    ("code", "number"),
    [(IN_A_BLOCK, signal.SIGKILL), (NEVER_CLOSED, signal.SIGINT), (TWO_CLUSTERS, signal.SIGTERM)],
    ids=["killed", "never closed", "two clusters"],
)
def test_a_local_cluster_ends_with_its_driver(drive, pool, code, number):
    driver, report = drive(code)
    driver.send_signal(number)
    driver.wait()
    assert eventually(lambda: not running(report)), running(report)
    assert all(member.alive for member in pool.members)
    assert not os.path.exists(report["environment"]["HOME"])
