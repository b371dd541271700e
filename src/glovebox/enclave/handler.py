"""What a listener needs of a session. It is only a type, so no server loads it."""

from typing import Protocol

from glovebox.wire.codec import Message


class RequestHandler(Protocol):
    def admit(self, size: int) -> bool: ...

    def answer(self, message: Message) -> Message | None: ...

    def stop(self) -> None:
        """Called on another thread, once the peer no longer waits for the answer."""

    def end_request(self) -> None:
        """Called once the reply has been sent."""

    def close(self) -> None: ...
