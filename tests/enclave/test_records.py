"""Every record of the wire survives a round trip, and each malformed field is refused by name."""

import dataclasses
from collections.abc import Sequence
from types import NoneType
from typing import Any, get_type_hints

import numpy as np
import pytest

import glovebox as gb
from glovebox.enclave.session import HANDLERS
from glovebox.wire import codec, handshake, products, replies, requests
from glovebox.wire.codec import NoRoomError
from glovebox.wire.records import Record
from glovebox.wire.requests import REQUESTS, ByteArray, Request, parse_request

RECORDS = [
    found
    for module in (handshake, products, replies, requests)
    for found in vars(module).values()
    if isinstance(found, type) and issubclass(found, Record)
    if found.__module__ == module.__name__ and found is not Request
]

# One value of each kind that the wire can carry, by name.
VALUES = {
    "none": None,
    "bool": True,
    "int": 7,
    "float": 0.5,
    "str": "secret-text",
    "bytes": b"secret-text",
    "map": {"a": 1},
    "array": np.arange(3.0),
    "byte array": np.arange(3, dtype=np.uint8),
    "empty": (),
    "bools": (True, False),
    "ints": (1, 2),
    "3 ints": (1, 2, 3),
    "2 ints and a bool": (1, 2, True),
    "2 floats": (0.5, 1e-5),
    "3 floats": (0.5, 0.5, 0.5),
    "strs": ("a", "b"),
    "str and int": ("a", 1),
    "names": (b"a", b"b"),
    "ints and none": (1, None),
    "arrays": (np.arange(2.0),),
    "ints and arrays": (1, np.arange(2.0)),
    "arrays and none": (np.arange(2), None),
    "types": (("float32", (2, 3)), ("bool", ())),
    "shares": ((b"seed", np.arange(2)), (2, 1), False),
    "shares with a number": ((7,), (2, 1), False),
    "types with a float size": (("float32", (2.0,)),),
    "types without a shape": (("float32",),),
}
_INTS = {"empty", "ints", "3 ints"}
_LISTS = {name for name, value in VALUES.items() if isinstance(value, tuple)}
# Which of them each annotation takes. This is written out, so as not to repeat the parser's logic.
TAKES = {
    bool: {"bool"},
    int: {"int"},
    float: {"float"},
    str: {"str"},
    bytes: {"bytes"},
    Any: set(VALUES),
    bytes | None: {"bytes", "none"},
    products.Operand: {"shares"},
    products.Operand | None: {"shares", "none"},
    Sequence[bytes]: {"empty", "names"},
    int | None: {"int", "none"},
    np.ndarray: {"array", "byte array"},
    np.ndarray | None: {"array", "byte array", "none"},
    ByteArray: {"byte array"},
    bytes | ByteArray: {"bytes", "byte array"},
    tuple[float, float]: {"2 floats"},
    tuple[float, float] | None: {"2 floats", "none"},
    tuple[str, int]: {"str and int"},
    tuple[int, int, int] | None: {"3 ints", "none"},
    Sequence[bool]: {"empty", "bools"},
    Sequence[int]: _INTS,
    Sequence[str]: {"empty", "strs"},
    Sequence[int | None]: _INTS | {"ints and none"},
    Sequence[np.ndarray]: {"empty", "arrays"},
    Sequence[np.ndarray | None]: {"empty", "arrays", "arrays and none"},
    Sequence[Any]: _LISTS,
    Sequence[Any] | None: _LISTS | {"none"},
    requests.Operands: _INTS | {"arrays", "ints and arrays"},
    requests.TensorTypes: {"empty", "types"},
}


def example(record):
    """Fields for it, none of which is empty or a default."""
    names = {f.name: min(TAKES[f.type] - {"none", "empty"}) for f in dataclasses.fields(record)}
    return {field: VALUES[name] for field, name in names.items()}


def sent(message):
    """The message as its receiver gets it."""
    _, packed, *contents = codec.encode(message)
    received, arrays = codec.decode(packed, codec.CAPS)
    for array, content in zip(arrays, contents, strict=True):
        codec.raw(array)[:] = content
    return received


@pytest.mark.parametrize("record", RECORDS)
def test_a_record_survives_a_round_trip_and_is_frozen(record):
    fields = example(record)
    message = sent(record(**fields).to_message())
    found = parse_request(message) if issubclass(record, Request) else record.parse(message)
    assert type(found) is record
    np.testing.assert_equal(vars(found), fields)
    assert "secret-text" not in repr(found)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.id = 0


@pytest.mark.parametrize("record", RECORDS)
def test_each_field_takes_only_values_of_its_type(record):
    for field in dataclasses.fields(record):
        for name, value in VALUES.items():
            message = sent(example(record) | {field.name: value})
            if name in TAKES[field.type]:
                np.testing.assert_equal(getattr(record.parse(message), field.name), value)
                continue
            with pytest.raises(
                gb.EnclaveError, match=f"^malformed message: {field.name} "
            ) as error:
                record.parse(message)
            assert "secret-text" not in str(error.value)


@pytest.mark.parametrize("record", RECORDS)
def test_only_an_optional_field_may_be_missing(record):
    for field in dataclasses.fields(record):
        message = {name: value for name, value in example(record).items() if name != field.name}
        if field.default is not dataclasses.MISSING:
            assert getattr(record.parse(message), field.name) == field.default
            assert field.name not in record(**message).to_message()
        elif "none" in TAKES[field.type]:
            assert record.parse(message).to_message()[field.name] is None
        else:
            with pytest.raises(gb.EnclaveError, match=f"^malformed message: {field.name} "):
                record.parse(message)


@pytest.mark.parametrize("kind", REQUESTS)
def test_an_enclave_refuses_each_malformed_field_and_goes_on(box, kind):
    good = {"type": kind, **example(REQUESTS[kind])}
    for field in dataclasses.fields(REQUESTS[kind]):
        for name in sorted(VALUES.keys() - TAKES[field.type]):
            with pytest.raises(gb.EnclaveError, match=f"^malformed message: {field.name} "):
                box._session.request(good | {field.name: VALUES[name]})
    assert box.decrypt(box.encrypt(1) + 1) == 2


def test_a_request_has_the_fields_of_the_protocol_and_ignores_others():
    message = {"type": "run", "program": 1, "inputs": (2,), "keep": (None,), "loop": None}
    assert requests.RunRequest(1, (2,), (None,), None).to_message() == message
    assert parse_request(message | {"later": 1}).to_message() == message


@pytest.mark.parametrize("kind", [None, 7, b"run", ("run",), {}, np.zeros(1)])
def test_a_type_that_is_no_string_is_refused(kind):
    with pytest.raises(gb.EnclaveError, match="malformed message: type"):
        parse_request({"type": kind})


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_request_determines_its_reply(kind):
    request, reply = REQUESTS[kind](**example(REQUESTS[kind])), replies.reply_type(kind)
    if kind == "free":
        assert reply is NoneType
    else:
        assert type(replies.parse_reply(request, sent(example(reply)))) is reply


@pytest.mark.parametrize("kind", REQUESTS)
def test_each_request_has_a_handler_that_takes_it_and_gives_its_reply(kind):
    hints = get_type_hints(HANDLERS[REQUESTS[kind]])
    assert (hints["request"], hints["return"]) == (REQUESTS[kind], replies.reply_type(kind))


def test_a_field_that_cannot_be_checked_is_refused_when_its_record_is_defined():
    with pytest.raises(TypeError, match="cannot have a field"):

        class Unchecked(Record):
            names: dict[str, int]


@pytest.mark.parametrize("error", [gb.PolicyError("no"), NoRoomError("full", may_pass=True)])
def test_a_refusal_survives_a_round_trip(error):
    found = replies.decode_error(sent(codec.encode_error(error)))
    assert (type(found), str(found), vars(found)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("name", ["SystemExit", "__doc__", "__builtins__"])
def test_a_refusal_cannot_name_a_foreign_exception(name):
    assert type(replies.decode_error({"error": name, "text": ""})) is gb.EnclaveError
