"""The embedded enclave starts and dies with its host, and a failure is an error, never a hang."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from support import Served, eventually

import glovebox as gb
from glovebox.client import embedded
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT64, TensorType
from glovebox.training.loop import Loop


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def count_to(box, steps):
    counter = placeholder(TensorType((), FLOAT64))
    state, _ = Loop(box._session, [(counter, counter + 1)], [], [], []).run(steps, [np.zeros(())])
    return box._session.download(state)[0]


def test_it_dies_when_closed_and_says_so_afterwards():
    with gb.Enclave() as box:
        pid, x = box._child.process.pid, box.encrypt(1.0)
        assert "protects nothing" in repr(box)
    assert is_gone(pid)
    with pytest.raises(gb.EnclaveError, match="closed"):
        box.decrypt(x)
    box.close()


def test_it_lives_as_long_as_one_of_its_secrets():
    box = gb.Enclave()
    x, pid = box.encrypt(2.0), box._child.process.pid
    del box
    gc.collect()
    assert x._node.runtime.values([x]) == [2]
    del x
    gc.collect()
    assert is_gone(pid)


HOST = """
import os, sys, glovebox as gb
box = gb.Enclave()
if sys.argv[1] == "fork" and not os.fork():
    sys.stdin.read()
    os._exit(0)
print(box._child.process.pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("mode", ["alone", "fork"])
def test_it_dies_when_its_host_is_killed(mode):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOST, mode], **pipes) as host:
        pid = int(host.stdout.readline())
        assert b"protects nothing from this host" in host.stderr.readline()
        assert not is_gone(pid)
        host.kill()
        assert eventually(lambda: is_gone(pid))


def test_it_starts_after_tensorflow_has_run_and_does_not_load_it():
    import tensorflow as tf

    tf.matmul(tf.ones((200, 200)), tf.ones((200, 200)))
    with gb.Enclave() as box:
        assert box.decrypt(gb.nn.sigmoid(box.encrypt(0.0))) == 0.5
        mapped = [area.path for area in psutil.Process(box._child.process.pid).memory_maps()]
    assert any("numpy" in path for path in mapped)
    assert not [path for path in mapped if re.search("/(tensorflow|pyarrow|pandas)/", path)]


def test_the_enclave_imports_only_its_own_layers():
    code = "import sys, glovebox.enclave.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("glovebox.")}
    assert ours.isdisjoint(["cli", "client", "keras", "owner", "tensorflow"])
    assert "enclave" in ours


def test_one_that_never_starts_is_an_error(monkeypatch):
    monkeypatch.setattr(embedded, "_COMMAND", (sys.executable, "-c", "pass"))
    with pytest.raises(gb.EnclaveError, match="exited, or did not start"):
        gb.Enclave()


def test_one_that_hangs_at_its_start_is_stopped(monkeypatch):
    monkeypatch.setattr(embedded, "_COMMAND", (sys.executable, "-c", "import time; time.sleep(99)"))
    before = psutil.Process().children()
    with pytest.raises(gb.EnclaveError, match=r"within 0\.2 s"):
        embedded.Child(0.2)
    assert psutil.Process().children() == before


def test_one_that_is_killed_in_the_middle_of_a_request_is_an_error():
    with gb.Enclave() as box:
        threading.Timer(0.3, box._child.process.kill).start()
        for _ in range(2):
            with pytest.raises(gb.EnclaveError, match="closed the connection"):
                count_to(box, 10**12)


def test_one_that_is_paused_is_an_error():
    with gb.Enclave(timeout=1) as box:
        box._child.process.send_signal(signal.SIGSTOP)
        os.waitpid(box._child.process.pid, os.WUNTRACED)  # Until then it could still answer.
        with pytest.raises(gb.EnclaveError, match="silent for 1 s"):
            box.encrypt(1.0)


def test_one_that_is_busy_for_longer_than_the_timeout_is_waited_for():
    with gb.Enclave(timeout=1.5) as box:
        threading.Timer(3.5, box._child.process.kill).start()
        with pytest.raises(gb.EnclaveError, match="closed the connection"):
            count_to(box, 10**12)


def test_ctrl_c_while_waiting_loses_nothing(ctrl_c):
    with gb.Enclave() as box:
        x = box.encrypt([1.0, 2.0])
        box._child.process.send_signal(signal.SIGSTOP)
        os.waitpid(box._child.process.pid, os.WUNTRACED)
        ctrl_c(after=0.3)
        with pytest.raises(KeyboardInterrupt):
            box.decrypt(x + 1)
        box._child.process.send_signal(signal.SIGCONT)
        assert box.decrypt(x * 10).tolist() == [10, 20]


def test_threads_can_share_an_enclave(box):
    results = {}

    def work(number):
        results[number] = [box.decrypt(box.encrypt(number) + step) for step in range(30)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: list(range(number, number + 30)) for number in range(4)}


def test_serve_prints_its_address_and_key_first(served):
    assert re.fullmatch(r"listening on 127\.0\.0\.1:\d+ key [0-9a-f]{64}\n", served.first_line)


SERVED_HOST = """
import sys, numpy as np, glovebox as gb
box = gb.Enclave.connect(sys.argv[1], trust_key=sys.argv[2])
x = box.encrypt(np.ones(40 << 20, bool))
print(flush=True)
sys.stdin.read()
"""


def test_a_paused_host_holds_up_nobody_and_a_killed_one_leaves_nothing_behind():
    with Served("--memory", "170000000") as server, server.connect() as box:
        command = [sys.executable, "-c", SERVED_HOST, server.address, server.fingerprint]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
            host.stdout.readline()
            host.send_signal(signal.SIGSTOP)

            def fits():
                try:
                    return box.encrypt(np.ones(70 << 20, bool)).size
                except gb.EnclaveError:
                    return False

            try:
                assert box.decrypt(box.encrypt(1) + 1) == 2
                assert not fits()
            finally:
                host.kill()
        assert eventually(fits)


@pytest.mark.parametrize("stage", ["send", "receive"])
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_waits_for_a_message_to_end_unless_pressed_again(remote, stage, presses):
    x, channel = remote.encrypt(np.arange(3.0)), remote._session.connection._channel
    remote.decrypt(x)

    def interrupted(*args):
        delattr(channel, stage)
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return getattr(channel, stage)(*args)

    setattr(channel, stage, interrupted)
    with pytest.raises(KeyboardInterrupt):
        remote.decrypt(x + 1)
    if presses == 1:
        assert remote.decrypt(x * 2).tolist() == [0, 2, 4]
    else:
        with pytest.raises(gb.EnclaveError, match="mid-message"):
            remote.decrypt(x)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_is_not_lost_while_a_value_is_freed(remote, monkeypatch):
    held = [remote.encrypt(np.zeros(1 << 20))]
    monkeypatch.setattr(remote._session, "flush", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        eventually(held.clear, seconds=5)
