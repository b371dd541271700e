"""What the network sees, what the host sees, and what the enclave makes of an altered file."""

import contextlib
import socket
import ssl
import threading

import numpy as np
import pytest
from support import Owner

import glovebox as gb
from glovebox.sealed.files import read_header
from glovebox.wire import codec, tls
from glovebox.wire.channel import Channel

COLUMNS = {
    "salary": np.random.default_rng(0).normal(size=500),
    "illness": np.resize(["chickenpox", "scarlet fever"], 500),
}
# Any 16 bytes in a row of the table would do; these are its first two cells and its names.
PLAINTEXT = [COLUMNS["salary"][:2].tobytes(), b"chickenpox", b"scarlet fever"]


class Wiretap:
    """Forwards one connection to `address`, and keeps every byte of both directions."""

    def __init__(self, address):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = tls.format_address(*self.listener.getsockname())
        self.heard = bytearray(), bytearray()
        self.thread = threading.Thread(target=self._run, args=(address,), daemon=True)
        self.thread.start()

    def _run(self, address):
        with self.listener, self.listener.accept()[0] as near:
            far = socket.create_connection(tls.parse_address(address))
            back = threading.Thread(target=self._copy, args=(far, near, self.heard[1]))
            back.start()
            self._copy(near, far, self.heard[0])
            back.join()
            far.close()

    def _copy(self, source, sink, heard):
        while data := source.recv(1 << 16):
            heard += data
            sink.sendall(data)
        with contextlib.suppress(OSError):  # The other end may have gone already.
            sink.shutdown(socket.SHUT_WR)


def test_recorded_traffic_holds_no_plaintext(owner, served):
    tap, mine = Wiretap(served.address), np.random.default_rng(1).normal(size=500)
    with gb.Enclave.connect(tap.address, trust_key=served.fingerprint) as box:
        table = owner.lend(COLUMNS, box, served, open=True)
        salary, echoed = box.decrypt([table["salary"], box.encrypt(mine)])
        assert box._session.connection._channel.socket.version() == "TLSv1.3"
    tap.thread.join(20)
    np.testing.assert_array_equal([salary, echoed], [COLUMNS["salary"], mine])
    for heard in tap.heard:
        assert len(heard) > salary.nbytes + mine.nbytes
        for text in [*PLAINTEXT, mine[:2].tobytes(), b"salary", b"program"]:
            assert text not in heard


@pytest.mark.parametrize("is_open", [False, True])
def test_inside_the_connection_the_host_sees_rows_only_if_the_grant_is_open(
    owner, remote, served, monkeypatch, is_open
):
    seen, fill = bytearray(), Channel._fill
    monkeypatch.setattr(Channel, "_fill", lambda self, view: fill(self, view) or seen.extend(view))
    table = owner.lend(COLUMNS, remote, served, open=is_open)
    remote.export({"all": remote.compute(table["salary"] * 1)}, owner.path())
    try:
        remote.decrypt(table["salary"])
    except gb.PolicyError as error:
        seen += str(error).encode()
    assert [text in seen for text in PLAINTEXT] == [is_open, False, False]


def test_another_key_is_refused_before_anything_is_sent(served):
    with pytest.raises(gb.AttestationError, match="key that you trust"):
        gb.Enclave.connect(served.address, trust_key="0" * 64)
    with pytest.raises(gb.AttestationError, match="has 64 characters, not 60"):
        gb.Enclave.connect(served.address, trust_key=served.fingerprint[:60])


def test_tls_1_2_is_refused(served):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    address = tls.parse_address(served.address)
    with socket.create_connection(address) as plain, pytest.raises(ssl.SSLError):
        context.wrap_socket(plain)


def test_the_embedded_enclave_answers_only_its_parent(box):
    with pytest.raises(gb.EnclaveError, match="access token"):
        gb.Enclave.connect(box._child.address, trust_key=box._child.fingerprint)


OVERSIZED_ARRAY = b"\x81\xa1x\xc7\x09\x00\x04" + (1 << 40).to_bytes(8, "little")


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (codec.LENGTH.pack(codec.CAPS.map + 1), "over the limit"),
        (codec.LENGTH.pack(len(OVERSIZED_ARRAY)) + OVERSIZED_ARRAY, "over one message's limit"),
        (codec.LENGTH.pack(3) + b"\xc1\xc1\xc1", "malformed"),
        (codec.LENGTH.pack(1) + b"\x01", "malformed"),
    ],
)
def test_a_bad_frame_ends_its_connection_and_no_other(remote, served, frame, complaint):
    channel = remote._session.connection._channel
    channel.send([frame])
    assert complaint in channel.receive()["text"]
    with pytest.raises(ConnectionResetError):
        channel.receive()
    with served.connect() as other:
        assert other.decrypt(other.encrypt(1) + 1) == 2


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


# Each gets the file, where its first block of rows starts, and the size of one such chunk.
DAMAGE = {
    "flipped": lambda data, at, size: flip(data, at + size + 5),
    "flipped header": lambda data, at, size: data.replace(b"value", b"valve", 1),
    "cut inside a chunk": lambda data, at, size: data[:-7],
    "cut between chunks": lambda data, at, size: data[: at + 2 * size],
    "chunk removed": lambda data, at, size: data[:at] + data[at + size :],
    "reordered": lambda data, at, size: (
        data[:at] + data[at + size : at + 2 * size] + data[at : at + size] + data[at + 2 * size :]
    ),
    "chunk appended": lambda data, at, size: data + data[at : at + size],
    "byte appended": lambda data, at, size: data + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_the_enclave_refuses_an_altered_file(owner, box, damage):
    path = owner.seal({"value": np.arange(100_000.0)})
    with path.open("rb") as stream:
        header = read_header(stream)
    data, tag = path.read_bytes(), 16
    at = len(header.raw) + header.record_size(0) + tag
    path.write_bytes(damage(data, at, header.record_size(1) + tag))
    with pytest.raises(gb.IntegrityError, match=path.name):
        box.load(path, key=owner.key)
    path.write_bytes(data)
    assert box.decrypt(box.load(path, key=owner.key)["value"][-1]) == 99_999


def test_the_enclave_refuses_a_wrong_key(owner, box, tmp_path):
    with pytest.raises(gb.IntegrityError, match="another key"):
        box.load(owner.seal(COLUMNS), key=Owner(tmp_path / "stranger").key)
