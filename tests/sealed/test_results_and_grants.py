import io

import msgpack
import numpy as np
import pytest
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from whole_files import seal_arrays

from glovebox.errors import AttestationError, IntegrityError, ShapeError, UnsupportedError
from glovebox.sealed.files import read_header
from glovebox.sealed.grant import Policy, open_grant
from glovebox.sealed.keys import TableKey, combine
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_result import ResultReader
from glovebox.sealed.records import RecordCipher

OWNER = OwnerKey.generate()
FIRST, SECOND = OWNER.new_table_key(), OWNER.new_table_key()
ENCLAVE = X25519PrivateKey.generate()
PUBLIC = ENCLAVE.public_key().public_bytes_raw()


def read(data, tables):
    stream = io.BytesIO(data)
    reader = ResultReader(read_header(stream), tables)
    reader.feed(stream.read())
    return reader.finish()


def test_results_keep_shapes_and_dtypes():
    arrays = {
        "scalar": np.array(1.5, np.float32),
        "empty": np.zeros((0, 3), np.int64),
        "transposed": np.arange(6, dtype=np.int32).reshape(2, 3).T,
        "broadcast": np.broadcast_to(True, (2, 2)),
        "large": np.arange(300_000.0),
        "last": np.zeros(0),
    }
    found = read(b"".join(seal_arrays("result", arrays, [FIRST, SECOND, FIRST])), [SECOND, FIRST])
    assert list(found) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_sizes_do_not_depend_on_values_and_no_two_files_match():
    values = (np.zeros(99), np.zeros(99), np.full(99, np.nan))
    files = [list(seal_arrays("result", {"x": x}, [FIRST])) for x in values]
    assert len({tuple(map(len, pieces)) for pieces in files}) == 1
    assert files[0][1] != files[1][1]


def test_cutting_an_empty_last_array_is_noticed():
    pieces = list(seal_arrays("result", {"x": np.ones(2), "y": np.ones(0)}, [FIRST]))
    with pytest.raises(IntegrityError, match="cut short"):
        read(b"".join(pieces[:-1]), [FIRST])


@pytest.mark.parametrize("own_key", [bytes(32), b"\xff" * 32])
@pytest.mark.parametrize("own_id", [FIRST.id, bytes(32)], ids=["copied id", "own id"])
@pytest.mark.parametrize("order", [1, -1])
def test_mixing_in_a_table_of_ones_own_opens_nothing(own_id, own_key, order):
    own = TableKey(own_id, own_key)
    data = b"".join(seal_arrays("result", {"x": np.ones(3)}, [FIRST, own][::order]))
    header = read_header(io.BytesIO(data))
    with pytest.raises(IntegrityError):
        RecordCipher(header, combine([own], header.salt))
    assert list(read(data, [FIRST, own])) == ["x"]


def test_a_copied_id_does_not_forge_a_result():
    data = b"".join(seal_arrays("result", {"x": np.ones(3)}, [TableKey(FIRST.id, bytes(32))]))
    with pytest.raises(IntegrityError):
        read(data, [FIRST])


def test_what_a_result_cannot_hold_is_refused_at_the_call():
    with pytest.raises(UnsupportedError, match="no sealed table"):
        seal_arrays("result", {"x": np.ones(1)}, [])
    for arrays in ({}, {"x": np.array(["a"])}, {1: np.ones(1)}):
        with pytest.raises(ShapeError):
            seal_arrays("result", arrays, [FIRST])


@pytest.mark.parametrize("policy", [Policy(), Policy(open=True), Policy(reveal_bytes=64)])
def test_grants_round_trip_with_fresh_ids(policy):
    blobs = [seal_grant(FIRST, policy, PUBLIC) for _ in range(2)]
    one, two = (open_grant(blob, ENCLAVE) for blob in blobs)
    assert (one.table, one.policy) == (FIRST, policy)
    assert one.id != two.id
    assert FIRST.key not in blobs[0]


def test_a_grant_is_for_one_enclave():
    with pytest.raises(IntegrityError, match="restart voids it"):
        open_grant(seal_grant(FIRST, Policy(), PUBLIC), X25519PrivateKey.generate())


def test_cut_or_flipped_grants_are_refused():
    blob = seal_grant(FIRST, Policy(), PUBLIC)
    start = blob.index(b"\n") + 1
    changed = [blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :] for at in range(start, len(blob))]
    low_order = blob[:start] + bytes(32) + blob[start + 32 :]
    for bad in [*changed, *(blob[:size] for size in range(len(blob))), blob + b"\0", low_order]:
        with pytest.raises(IntegrityError):
            open_grant(bad, ENCLAVE)
    with pytest.raises(UnsupportedError):
        open_grant(blob.replace(b"/1\n", b"/2\n", 1), ENCLAVE)


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        ({"epsilon": 1.0}, IntegrityError),
        ({"epsilon": float("nan"), "delta": 1e-5}, IntegrityError),
        ({"epsilon": 1.0, "delta": 1e-5, "open": True}, IntegrityError),
        ({"open": True, "expires": 5}, UnsupportedError),
        ({"open": 1}, IntegrityError),
        ({"open": True, "reveal_bytes": 8}, IntegrityError),
        *(({"reveal_bytes": size}, IntegrityError) for size in (-1, 2**63, 8.0, True, None)),
        (None, IntegrityError),
    ],
)
def test_policies_that_cannot_be_honoured_are_refused(policy, error):
    line = b"glovebox-grant/1\n"
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    body = msgpack.packb({"id": bytes(16), "table": FIRST.id, "key": FIRST.key, "policy": policy})
    with pytest.raises(error):
        open_grant(line + suite.encrypt(body, ENCLAVE.public_key(), info=line), ENCLAVE)


@pytest.mark.parametrize("enclave_key", [b"short", bytes(32)])
def test_an_unusable_enclave_key_gets_no_grant(enclave_key):
    with pytest.raises(AttestationError):
        seal_grant(FIRST, Policy(), enclave_key)
