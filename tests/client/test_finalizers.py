import sys

from glovebox.client.session import Handle


def test_dropping_a_small_value_runs_no_code_in_which_ctrl_c_would_be_lost(box):
    handle, events = Handle(box._session), []
    id = handle.id
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        del handle
    finally:
        sys.setprofile(None)
    assert "call" not in events
    assert id in box._session.dropped
