"""The records that carry a link to a worker."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cryptography.exceptions import InvalidTag

from glovebox.wire import codec
from glovebox.wire.bulk import RECORD_SIZE, BulkSocket
from glovebox.wire.channel import Channel

KEY, TEXT = bytes(range(32)), b"a share of a table"


@contextlib.contextmanager
def end(is_worker, key=KEY):
    """One end of a link, and the network's side of its socket."""
    near, far = socket.socketpair()
    near.settimeout(20)
    with BulkSocket(near, key, is_worker) as bulk, far:
        yield bulk, far


def records(is_worker, count=2):
    with end(is_worker) as (bulk, network):
        return [bulk.sendall(TEXT) or network.recv(1000) for _ in range(count)]


def delivered(data, is_worker=True, key=KEY):
    with end(is_worker, key) as (bulk, network):
        network.sendall(data)
        network.shutdown(socket.SHUT_WR)
        buffer = memoryview(bytearray(100))
        return [bytes(buffer[: bulk.recv_into(buffer, 100)]) for _ in range(2)]


def test_the_network_sees_neither_the_text_nor_that_it_repeats():
    seen = [*records(False), *records(True)]
    assert len({record[4:12] for record in seen}) == 4
    assert not any(TEXT[:4] in record for record in seen)
    assert delivered(b"".join(seen[:2])) == delivered(b"".join(seen[2:]), False) == [TEXT] * 2


def test_a_record_that_is_altered_moved_or_reflected_is_refused():
    first, second, third = records(False, 3)
    for data in (second + first, first + first, first + third, b"".join(records(True))):
        with pytest.raises(InvalidTag):
            delivered(data)
    with pytest.raises(InvalidTag):
        delivered(first + second, key=bytes(32))
    for place in range(len(first)):
        altered = bytearray(first + second)
        altered[place] ^= 1
        with pytest.raises((InvalidTag, ConnectionResetError)):
            delivered(altered)


def test_a_stream_that_is_cut_short_is_refused():
    data = b"".join(records(False))
    for size in range(len(data)):
        with pytest.raises(ConnectionResetError):
            delivered(data[:size])


def test_no_part_of_a_record_is_given_out_before_its_tag_is_checked():
    altered, buffer = bytearray(records(False)[0]), memoryview(bytearray(4))
    altered[-1] ^= 1
    with end(True) as (bulk, network):
        network.sendall(altered)
        with pytest.raises(InvalidTag):
            bulk.recv_into(buffer, 4)
        assert not bulk.pending()
        assert not any(buffer)


@pytest.mark.parametrize("size", [1, RECORD_SIZE - 1, RECORD_SIZE, 5 * RECORD_SIZE + 3])
def test_messages_of_any_size_arrive_whole(size):
    array = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    near, far = socket.socketpair()
    far.settimeout(20)
    with (
        ThreadPoolExecutor(1) as pool,
        BulkSocket(near, KEY, False) as enclave,
        BulkSocket(far, KEY, True) as worker,
    ):
        pool.submit(Channel(enclave).send, codec.encode({"x": array}) * 2)
        for _ in range(2):
            Channel(worker).wait()
            assert np.array_equal(Channel(worker).receive()["x"], array)
