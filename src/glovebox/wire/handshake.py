"""The first message of a connection, and its reply."""

from glovebox.wire.records import Record


class Greeting(Record):
    """All that the first message is sure to have in another version of the protocol."""

    protocol: int


class Hello(Greeting):
    token: str


class EnclaveWelcome(Record):
    grant_key: bytes
    constant_time: bool  # Only the C++ core has constant-time kernels.


class WorkerWelcome(Record):
    worker: bool = False


class Challenge(Greeting):
    """Asks for attestation evidence. A verifier keeps its token to itself until it has seen it."""

    nonce: bytes


class ChallengeReply(Record):
    grant_key: bytes
    kind: str
    report: bytes
    certificates: bytes
