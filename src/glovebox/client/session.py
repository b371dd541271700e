"""The values and programs that one connection holds in its enclave."""

import functools
import gc
import itertools
import logging
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from glovebox.client import caveats, interrupts
from glovebox.client.channels_last import with_channels_last
from glovebox.client.connection import Connection
from glovebox.client.resident import ResidentOperands
from glovebox.core.graph import Streamed
from glovebox.core.lower import encode
from glovebox.core.program import Program
from glovebox.core.types import BOOL, Array, TensorType
from glovebox.sealed.header import Header
from glovebox.wire import requests as wire
from glovebox.wire.codec import Message, NoRoomError
from glovebox.wire.records import Record
from glovebox.wire.replies import parse_reply

_CACHED_PROGRAMS = 128
# A dropped value of this size is freed at once. Smaller ones wait for the next request.
_LARGE = 1 << 20
_NO_TENSOR = TensorType((), BOOL)
_log = logging.getLogger("glovebox.workers")
# In seconds: the backoff between retries for memory, and the wait after which a warning is logged.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONG_WAIT = 0.01, 0.5, 5.0

T = TypeVar("T")
R = TypeVar("R", bound=Record)


class Sizes(NamedTuple):
    """How many bytes go to the enclave at once. They follow from its memory limit alone."""

    limit: int
    resident: int  # The largest table that is kept whole.
    window: int  # The stored rows that are shuffled together.
    chunk: int  # The rows that an expression is computed for.
    piece: int  # The sealed bytes in one message.

    @classmethod
    def within(cls, limit: int) -> "Sizes":
        # Each size is the limit over a divisor, up to so many MiB.
        rules = (4, 128), (8, 32), (16, 16), (16, 4)
        return cls(limit, *(max(8, min(limit // divisor, most << 20)) for divisor, most in rules))

    def divided(self, divisor: int) -> "Sizes":
        """Smaller sizes, for an enclave that other clients use too."""
        names = "resident", "window", "chunk"
        return self._replace(**{name: max(1, getattr(self, name) // divisor) for name in names})


class Handle:
    """A value or a stream in the enclave, which is freed when this object is.

    The host picks the id before it asks, so even an interrupted request leaves nothing behind.
    """

    __slots__ = ("__del__", "__weakref__", "_session", "caveats", "free", "id", "type")

    def __init__(self, session: "Session", type: TensorType = _NO_TENSOR) -> None:
        self._session = session
        self.id = next(session.ids)
        self.type = type
        # Whether the grants release it to the host without limit.
        self.free = False
        self.caveats: tuple[caveats.Caveat, ...] = ()
        # Python discards a Ctrl-C that arrives in a finalizer's code, so most run no Python code.
        self.__del__ = (
            functools.partial(_drop_at_once, session, self.id)
            if type.nbytes >= _LARGE
            else functools.partial(session.dropped.append, self.id)
        )


def _drop_at_once(session: "Session", id: int) -> None:
    try:
        session.dropped.append(id)
        session.flush()
    except KeyboardInterrupt:
        interrupts.reraise_later()


@dataclass
class Workspace:
    """The reservations of one call, such as `fit`. See `workspace.py`."""

    session: "Session"
    sizes: Sizes | None = None
    bytes: int = 0
    handles: list[Handle] = field(default_factory=list)


# The workspaces of the calls that this thread is inside, outermost first.
workspaces: ContextVar[tuple[Workspace, ...]] = ContextVar("workspaces", default=())


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.ids = itertools.count()
        self.requests = 0
        self.dropped: deque[int] = deque()
        # Held across requests that must not be interleaved with another thread's.
        self.lock = threading.RLock()
        self._programs: OrderedDict[object, int] = OrderedDict()
        self._caching = True
        memory = connection.call(wire.MemoryRequest())
        self.sizes = Sizes.within(memory.limit)
        self._sharing = memory.sharing
        self._logged_routes: set[object] = set()
        # A cache of streamed columns that were needed whole, by source. Low memory empties it.
        self.column_cache = weakref.WeakKeyDictionary[Any, list[Handle]]()
        # Low memory empties this too.
        self._operands = ResidentOperands(memory.limit)
        # The header of each table that has been loaded, by its id.
        self.tables: dict[bytes, Header] = {}
        # The latest grant and the legend of each of those that has secret category names.
        self.legends: dict[bytes, tuple[bytes, bytes]] = {}
        # The copies of models' variables, which `training.state` keeps, by weak references.
        self.variables: dict[Any, Any] = {}
        # A zero with the label of the last private run's table, to seal its weights under.
        self.private_label: Handle | None = None
        # Gives the Runtime that this belongs to, while there is one.
        self.runtime: Callable[[], Any] = lambda: None

    def call(self, request: wire.Request[R]) -> R:
        """As `Connection.call`, but frees what was dropped first, and waits for memory."""
        return parse_reply(request, self.request(request.to_message()))

    def request(self, message: Message) -> Message:
        """As `call`, on unparsed messages."""
        self.requests += 1
        return self.retry_for_memory(lambda: self._request(message))

    def retry_for_memory(self, attempt: Callable[[], T]) -> T:
        """Retry for as long as the missing memory is held only temporarily, by other clients."""
        pause, waited = _FIRST_PAUSE, 0.0
        while True:
            try:
                return attempt()
            except NoRoomError as error:
                if not error.may_pass or self._would_deadlock():
                    raise
            time.sleep(pause)
            if waited < _LONG_WAIT <= (waited := waited + pause):
                logging.getLogger("glovebox").warning(
                    "Glovebox: waiting for other clients to give back the enclave's memory."
                )
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _would_deadlock(self) -> bool:
        """Whether this thread holds memory through another connection, as a callback may."""
        return any(
            w.session is not self and w.session.connection.grant_key == self.connection.grant_key
            for w in workspaces.get()
        )

    def _request(self, message: Message) -> Message:
        self.connection.settle()
        self.flush()
        try:
            return self.connection.request(message)
        except NoRoomError as error:
            cached = self.column_cache or self._operands.entries
            if not cached and (error.may_pass or not self._free_leftovers()):
                raise
        if self._operands.entries:
            with self.lock:
                self._operands.entries.clear()
        self.column_cache.clear()
        return self._request(message)

    def _free_leftovers(self) -> bool:
        """The last resort for memory: dropped models, and then the cached programs."""
        return self._free_dropped_models() or self.forget_programs()

    def forget_programs(self) -> bool:
        """Drop the cached programs, and say if there were any. A later run sends its own again."""
        with self.lock:
            self.dropped.extend(ids := list(self._programs.values()))
            self._programs.clear()
        return bool(ids)

    def _free_dropped_models(self) -> bool:
        """Models hold reference cycles, so a dropped one keeps its memory until it is collected."""
        if held := len(self.variables):
            gc.collect()
        return len(self.variables) < held

    def flush(self, at_once: bool = False) -> None:
        """Free what has been dropped. `at_once` does so even behind an abandoned request."""
        ids: list[int] = []
        try:
            while len(ids) < 1_000_000:
                ids.append(self.dropped.popleft())
        except IndexError:
            pass
        if ids and not self.connection.notify(wire.FreeRequest(ids).to_message(), at_once):
            self.dropped.extend(ids)

    def run(
        self,
        program: Program,
        inputs: Sequence[Handle | Array | Streamed],
        keep: Sequence[TensorType | None],
        loop: tuple[int, int, int] | None = None,
        key: object = None,
    ) -> list[Any]:
        """One round trip. Each output with a type in `keep` becomes a Handle, the others arrays.

        The program is sent only the first time. `key` stands for it, to save hashing a long one.
        """
        if any(isinstance(item, Streamed) for item in inputs):
            with needing_whole_columns():
                return self.run(program, made_resident(inputs), keep, loop, key)
        if self._sharing:
            with self.lock:
                inputs = self._operands.substitute(program, inputs, lambda x: self.upload([x])[0])
        handles = [None if type is None else Handle(self, type) for type in keep]
        given: list[Any] = [item.id if isinstance(item, Handle) else item for item in inputs]
        kept = [None if handle is None else handle.id for handle in handles]
        key = program if key is None else key
        with self.lock:
            # It leaves the cache until the run succeeds, so after a failure it is sent again.
            id, define = self._programs.pop(key, None), None
            if id is None:
                id, define = next(self.ids), encode(with_channels_last(program))
            try:
                if self._sharing and _log.isEnabledFor(logging.INFO):
                    ids = [item if isinstance(item, int) else None for item in given]
                    self._log_routes(wire.RoutesRequest(id, ids, loop, define))
                    define = None  # That request has sent the program.
                reply = self.call(wire.RunRequest(id, given, kept, loop, define))
            except BaseException:
                self.dropped.append(id)
                raise
            self._programs[key] = id
            if not self._caching:
                self.dropped.append(self._programs.pop(key))
            elif len(self._programs) > _CACHED_PROGRAMS:
                self.dropped.append(self._programs.popitem(last=False)[1])
        return _results(reply, handles, caveats.propagate(program, inputs, loop[1] if loop else 0))

    def run_ahead(
        self,
        program: Program,
        inputs: Sequence[Handle | Array | Streamed],
        keep: Sequence[TensorType],
        loop: tuple[int, int, int],
        key: object,
    ) -> Callable[[], list[Handle] | None]:
        """Start a loop that has run before, so that the host can work meanwhile.

        Gives a function that waits for the outputs. If that gives None, nothing has changed, and
        the caller uses `run`, which deals with whatever stood in the way.
        """
        with self.lock:
            id = self._programs.get(key)
            if id is None or self._sharing or any(isinstance(x, Streamed) for x in inputs):
                return lambda: None
            handles = [Handle(self, type) for type in keep]
            given: list[Any] = [item.id if isinstance(item, Handle) else item for item in inputs]
            request = wire.RunRequest(id, given, [handle.id for handle in handles], loop, None)
            self.connection.settle()
            self.flush()
            replies = self.connection.post(request.to_message())
        inherited = caveats.propagate(program, inputs, loop[1])

        def finish() -> list[Handle] | None:
            self.connection.settle()
            if not replies or "error" in replies[0]:
                return None
            return _results(parse_reply(request, replies[0]), handles, inherited)

        return finish

    @contextmanager
    def without_caching(self) -> Iterator[None]:
        """Drop each program after its run: plans among large buffers fragment the heap."""
        with self.lock:
            before, self._caching = self._caching, False
            try:
                yield
            finally:
                self._caching = before

    def _log_routes(self, request: wire.RoutesRequest) -> None:
        """Log where a run's products will go, unless that is as before."""
        lines = self.call(request).lines
        if lines and (request.program, lines) not in self._logged_routes:
            self._logged_routes.add((request.program, lines))
            for line in lines:
                _log.info("%s", line)

    def budget(self, handles: Sequence[Handle]) -> wire.BudgetReply:
        """What the grants still allow for a value that depends on all of these."""
        return self.call(wire.BudgetRequest([handle.id for handle in handles]))

    def upload(self, arrays: Sequence[Array]) -> list[Handle]:
        types = tuple(TensorType(array.shape, array.dtype) for array in arrays)
        return self.run(Program(types, (), tuple(range(len(types)))), arrays, types)

    def download(self, handles: Sequence[Handle]) -> list[Array]:
        return list(self.call(wire.ReadRequest([handle.id for handle in handles])).values)


def _results(
    reply: wire.RunReply,
    handles: Sequence[Handle | None],
    inherited: Sequence[tuple[caveats.Caveat, ...]],
) -> list[Any]:
    for news in reply.news:
        _log.warning("Glovebox: %s. What cannot leave is computed in the enclave.", news)
    for handle, free, own in zip(handles, reply.free, inherited, strict=True):
        if handle is not None:
            handle.free, handle.caveats = free, own
    values = iter(reply.values)
    return [next(values) if handle is None else handle for handle in handles]


def made_resident(items: Sequence[Any]) -> list[Any]:
    """The items, with a Handle in place of each Streamed column. That takes one pass for a file."""
    wanted: dict[Any, list[Streamed]] = {}
    for item in items:
        if isinstance(item, Streamed):
            wanted.setdefault(item.source, []).append(item)
    found: dict[Streamed, Handle] = {}
    for source, own in wanted.items():
        found.update(zip(own, source.resident([item.column for item in own]), strict=True))
    return [found[item] if isinstance(item, Streamed) else item for item in items]


@contextmanager
def needing_whole_columns() -> Iterator[None]:
    try:
        yield
    except NoRoomError as error:
        raise NoRoomError(
            "this expression needs all rows of a streamed table or prediction at once, and they "
            "do not fit in the enclave. Take a slice of the rows or fewer columns; use fit, "
            "evaluate, predict, export or a sum, mean, max or min, which stream whatever is "
            f"computed row by row; or raise `serve --memory`. In detail: {error}"
        ) from None
