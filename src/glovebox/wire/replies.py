"""The host's half of the protocol: a reply becomes a record, and a refusal an exception."""

import functools
from typing import Any, TypeVar, get_args

from glovebox import errors
from glovebox.wire.codec import Message, NoRoomError
from glovebox.wire.records import Record
from glovebox.wire.requests import REQUESTS, Request

R = TypeVar("R", bound=Record)


class Refusal(Record):
    """What `codec.encode_error` writes. Any request may get it in place of its reply."""

    error: str
    text: str
    full: bool = False
    may_pass: bool = False


def decode_error(message: Message) -> errors.Error:
    """The peer can choose only among Glovebox's own errors."""
    refusal = Refusal.parse(message)
    if refusal.full:
        return NoRoomError(refusal.text, may_pass=refusal.may_pass)
    kind = vars(errors).get(refusal.error)
    if not (isinstance(kind, type) and issubclass(kind, errors.Error)):
        kind = errors.EnclaveError
    error: errors.Error = kind(refusal.text)
    return error


def parse_reply(request: Request[R], message: Message) -> R:
    """The reply to `request`. Raises EnclaveError if it is malformed."""
    reply: R = reply_type(request.kind).parse(message)
    return reply


@functools.cache
def reply_type(kind: str) -> Any:
    """The `R` of that kind's `Request[R]`."""
    (found,) = get_args(vars(REQUESTS[kind])["__orig_bases__"][0])
    return found
