"""Records all that passes between a host and its enclave."""

import contextlib
import gc

import pytest
from leaks.sight import Seen, frozen

import glovebox as gb


@contextlib.contextmanager
def watching(box, view=dict, sent=dict):
    """Each message that the host sends, bit for bit, with the reply or the refusal."""
    transcript, connection = [], box._session.connection

    def recording(send):
        def record(message, *args):
            reply = None
            try:
                return (reply := send(message, *args))
            except gb.Error as error:
                reply = repr(error)
                raise
            finally:
                shown = view(reply) if isinstance(reply, dict) else reply
                transcript.append(Seen(message["type"], frozen([sent(message), shown])))

        return record

    with pytest.MonkeyPatch.context() as patch:
        for name in "request", "notify":
            patch.setattr(connection, name, recording(getattr(connection, name)))
        gc.disable()  # When it runs is chance, and decides when some values are freed.
        try:
            yield transcript
        finally:
            gc.enable()
