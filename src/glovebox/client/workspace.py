"""Reserves enclave memory for a pass over rows, so that clients take turns rather than fail.

A pass asks once, before it holds anything. Clients that each held a part and waited for the rest
would deadlock.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from glovebox.client.session import Handle, Session, Sizes, Workspace, workspaces
from glovebox.wire.codec import NoRoomError
from glovebox.wire.requests import ReserveRequest

# Before a pass waits for memory, it tries windows and chunks that are smaller by these factors.
_DIVISORS = (1, 2, 4, 8)
# If every client that the enclave admits kept 1 / this of its memory, half would still be free.
_SMALL_PART = 64


@contextmanager
def working(session: Session) -> Iterator[None]:
    """What `reserve` takes in this block is given back when the outermost such block ends."""
    if _current(session):
        yield
        return
    workspace = Workspace(session)
    token = workspaces.set((*workspaces.get(), workspace))
    try:
        yield
    finally:
        workspaces.reset(token)
        _give_back(workspace)


def give_back_reserved(session: Session) -> None:
    """Before waiting for a pool's jobs: the lead's would wait for this memory for ever."""
    if workspace := _current(session):
        _give_back(workspace)


def _give_back(workspace: Workspace) -> None:
    if workspace.handles:
        workspace.handles.clear()
        workspace.bytes = 0
        workspace.session.flush(at_once=True)


def reserve(session: Session, need: Callable[[Sizes], int]) -> Sizes:
    """The sizes to work in, with `need(sizes)` bytes reserved if they can be had at all.

    The need is an estimate, so a pass that cannot have it is still tried.
    """
    if (workspace := _current(session)) is None:
        return session.sizes
    if workspace.sizes is None:
        workspace.sizes = _reserve_largest(workspace, need)
    else:
        with suppress(NoRoomError):
            _grow(workspace, Handle(session), need(workspace.sizes))
    return workspace.sizes


@contextmanager
def room_to_cache(session: Session, size: int) -> Iterator[bool]:
    """Whether to keep columns that could be streamed. With other clients, half must stay free.

    The block has their memory reserved, so that clients who ask at the same time see each other.
    """
    limit = session.sizes.limit
    if size <= limit // _SMALL_PART:
        yield True
        return
    handle, fits = Handle(session), False
    with suppress(NoRoomError):
        others = _request_reservation(session, handle, size)
        fits = others <= limit // _SMALL_PART or others + size <= limit // 2
    try:
        yield fits
    finally:
        del handle
        session.flush(at_once=True)


@contextmanager
def spare_room(session: Session, need: int, wanted: int) -> Iterator[int]:
    """How many of `wanted` bytes the block has reserved beyond `need`. None with other clients."""
    handle, spare, limit = Handle(session), 0, session.sizes.limit
    if wanted:
        with suppress(NoRoomError):
            others = _request_reservation(session, Handle(session), 0)
            if others <= limit // _SMALL_PART:
                size = min(need + wanted, limit - limit // _SMALL_PART)
                spare = session.connection.call(ReserveRequest(handle.id, size)).bytes - need
    try:
        yield max(spare, 0)
    finally:
        del handle
        if wanted:
            session.flush(at_once=True)


def _current(session: Session) -> Workspace | None:
    return next((found for found in workspaces.get() if found.session is session), None)


def _reserve_largest(workspace: Workspace, need: Callable[[Sizes], int]) -> Sizes:
    session, handle = workspace.session, Handle(workspace.session)
    choices = [session.sizes.divided(divisor) for divisor in _DIVISORS]

    def largest() -> Sizes:
        for sizes in choices[:-1]:
            with suppress(NoRoomError):
                _grow(workspace, handle, need(sizes))
                return sizes
        _grow(workspace, handle, need(choices[-1]))
        return choices[-1]

    try:
        return session.retry_for_memory(largest)
    except NoRoomError:
        return choices[-1]


def _grow(workspace: Workspace, handle: Handle, size: int) -> None:
    if (size := min(size, workspace.session.sizes.limit // 2)) > workspace.bytes:
        _request_reservation(workspace.session, handle, size)
        workspace.handles.append(handle)
        workspace.bytes = size


def _request_reservation(session: Session, handle: Handle, size: int) -> int:
    """Reserve without waiting. Returns what other connections hold."""
    session.flush()
    return session.connection.call(ReserveRequest(handle.id, size)).others
