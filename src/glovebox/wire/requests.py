"""Every request that a host can make of an enclave, and its reply.

The host chooses the ids of values, streams and programs. `free` in a reply says whether the grants
of a result let it back to the host without limit.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from glovebox.errors import EnclaveError
from glovebox.wire.codec import Message
from glovebox.wire.records import Record

R = TypeVar("R", bound=Record | None, covariant=True)
# Many bytes travel as an array, which saves copying them through the message's map.
ByteArray: TypeAlias = Annotated[np.ndarray, np.uint8]
# Each is a dtype's name and a shape.
TensorTypes: TypeAlias = Sequence[tuple[str, Sequence[int]]]
# Each is the id of a stored value, or a public array.
Operands: TypeAlias = Sequence[int | np.ndarray]

# By the "type" of their messages. The two-world test fails for one that its sessions do not make.
REQUESTS: dict[str, type["Request[Any]"]] = {}


class Request(Record, Generic[R]):
    """`R` is the type of its reply."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        super().__init_subclass__()
        cls.kind, REQUESTS[kind] = kind, cls

    def to_message(self) -> Message:
        return {"type": self.kind, **super().to_message()}


def parse_request(message: Message) -> Request[Any]:
    if type(kind := message.get("type")) is not str:
        raise EnclaveError("malformed message: type must be of type str")
    if kind not in REQUESTS:
        raise EnclaveError(f"this enclave knows no request {kind[:40]!r}")
    return REQUESTS[kind].parse(message)


class EmptyReply(Record):
    pass


class MemoryReply(Record):
    limit: int
    sharing: bool  # Whether the enclave has workers.


class MemoryRequest(Request[MemoryReply], kind="memory"):
    pass


class ReserveReply(Record):
    others: int  # The bytes that other connections hold.
    bytes: int  # Those reserved: fewer than were asked for, if this connection holds the rest.


class ReserveRequest(Request[ReserveReply], kind="reserve"):
    """Keep so many bytes for this connection, or all that it could have if it were alone."""

    id: int
    bytes: int


class ReadReply(Record):
    values: Sequence[np.ndarray]


class ReadRequest(Request[ReadReply], kind="read"):
    ids: Sequence[int]


class RunReply(ReadReply):
    free: Sequence[bool]
    news: Sequence[str]  # Warnings about workers.


class RunRequest(Request[RunReply], kind="run"):
    """Run a program. An output is kept under its id in `keep`, or sent back if it has none."""

    program: int
    inputs: Operands
    keep: Sequence[int | None]
    loop: tuple[int, int, int] | None  # The steps, and the numbers of carried and scanned inputs.
    define: Sequence[Any] | None = None  # The encoded program, unless it has been sent before.


class RoutesReply(Record):
    lines: Sequence[str]


class RoutesRequest(Request[RoutesReply], kind="routes"):
    """Where a run's large products would go. Inputs that would be sent with it are None."""

    program: int
    inputs: Sequence[int | None]
    loop: tuple[int, int, int] | None
    define: Sequence[Any] | None = None


class FreeRequest(Request[None], kind="free"):
    ids: Sequence[int]


class BudgetReply(Record):
    bytes: int | None  # None means any number.
    kind: str  # That of the grant which allows least: bytes, private, default, void or open.
    privacy: tuple[float, float]  # Epsilon and delta.
    unit: tuple[str, int] = ("", 1)  # The grant's `person` and `max_rows`.


class BudgetRequest(Request[BudgetReply], kind="budget"):
    ids: Sequence[int]


class LoadRequest(Request[EmptyReply], kind="load"):
    """Start to upload a table. `ids` name its columns, or its stream, and last its statistics."""

    header: bytes
    grant: bytes
    ids: Sequence[int]
    streamed: bool = False
    persons: bytes | ByteArray = b""  # Whose each row is, if the grant protects persons.


class RestoreRequest(Request[EmptyReply], kind="restore"):
    """Start to upload a checkpoint, under the grants of the tables that this connection loaded."""

    header: bytes
    ids: Sequence[int]


class ValuesReply(Record):
    free: Sequence[bool] = ()  # For each new value, or once for a fetch's columns.


class LoadDataRequest(Request[ValuesReply], kind="load_data"):
    data: bytes | ByteArray  # The file's next bytes, after a table's names. Empty at its end.


class FetchRequest(Request[EmptyReply], kind="fetch"):
    """Start to fetch so many rows of some columns of a streamed table or a spool."""

    id: int
    source: int
    columns: Sequence[int]
    rows: int


class FetchDataRequest(Request[ValuesReply], kind="fetch_data"):
    """Some sealed blocks of a fetch. With its last row, the columns become values under `ids`."""

    id: int
    ids: Sequence[int]
    blocks: Sequence[int]
    picks: Sequence[np.ndarray | None]  # The rows to take from each block, or None for all.
    data: bytes | ByteArray


class NamesRequest(Request[ValuesReply], kind="names"):
    """Keep one chunk of a table's names record under `id`, as int32 with the table's label."""

    id: int
    header: bytes
    grant: bytes
    chunk: int
    data: bytes | ByteArray


class DataReply(Record):
    data: ByteArray


class SpoolRequest(Request[DataReply], kind="spool"):
    """Start a spool of so many rows, each of `types`. The reply has the start of its file."""

    id: int
    rows: int
    types: TensorTypes
    block_size: int


class SpoolDataReply(DataReply):
    free: bool


class SpoolDataRequest(Request[SpoolDataReply], kind="spool_data"):
    """Add rows to a spool, one value for each column. The reply has the blocks that they fill."""

    id: int
    ids: Sequence[int]


class ExportStartReply(Record):
    header: bytes


class ExportRequest(Request[ExportStartReply], kind="export"):
    """Start a checkpoint, whose arrays have the types and the labels of these values."""

    id: int
    names: Sequence[str]
    ids: Sequence[int]


class ExportStartRequest(Request[ExportStartReply], kind="export_start"):
    """Start a result, under the keys of all the tables that the values `under` depend on."""

    id: int
    names: Sequence[str]
    types: TensorTypes
    under: Sequence[int]
    description: bytes = b""  # Goes into the header unread. See `sealed/description.py`.


class ExportDataRequest(Request[DataReply], kind="export_data"):
    """Seal elements `start` to `stop` of a value, as the next ones of one of a file's arrays."""

    id: int
    array: int
    value: int
    start: int
    stop: int


class PrivateReply(Record):
    noise: float  # The noise multiplier: its standard deviation over the clipping norm.


class PrivateRequest(Request[PrivateReply], kind="private"):
    """Start a run of DP-SGD, and pay for all its steps. `define` is its per-example program."""

    id: int
    define: Sequence[Any]
    states: int
    gradients: int
    columns: Sequence[int]
    rows: np.ndarray | None  # The table's rows to train on, or None for all.
    state: Operands
    constants: Operands
    epsilon: float
    delta: float
    clip_norm: float
    rate: float
    steps: int
    spare: int = 0  # Bytes to reserve for the host's own requests between the run's steps.


class PrivateStepsRequest(Request[ValuesReply], kind="private_steps"):
    """Take some of a run's steps. The new state and then the metrics are kept under `keep`."""

    id: int
    steps: int
    state: Operands
    keep: Sequence[int]


class MeasureRequest(Request[EmptyReply], kind="measure"):
    """Start a measurement for the call `id`. With `privacy` this starts the call, and pays."""

    id: int
    table: int  # A value or a stream with the table's label.
    privacy: tuple[float, float] | None  # Epsilon and delta.
    define: Sequence[Any]
    columns: int
    constants: Operands
    rows: int  # In a microbatch.
    share: float
    norm: float
    spare: int = 0  # Bytes to reserve for the chunks of rows.


class MeasureReply(Record):
    sums: np.ndarray
    deviation: float


class MeasureRowsRequest(Request[MeasureReply], kind="measure_rows"):
    """Add a chunk of rows to a call's measurement. Only the `last` one's reply holds anything."""

    id: int
    columns: Operands
    last: bool
