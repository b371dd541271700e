"""Every error that Glovebox raises on purpose. Messages give positions, never secret contents."""


class Error(Exception):
    """The base of all Glovebox errors."""


class ShapeError(Error, ValueError):
    """An operand's shape or dtype, or an argument, does not fit the operation."""


class UnsupportedError(Error):
    """The model, operation or file needs something that Glovebox cannot do."""


class PolicyError(Error):
    """The owner's grant does not allow the request."""


class IntegrityError(Error):
    """A sealed file or grant was altered, or belongs to another key."""


class AttestationError(Error):
    """The enclave is not the one that the caller chose to trust."""


class EnclaveError(Error):
    """The enclave could not be reached, stopped answering or refused a request."""


class TableError(Error):
    """A table could not be read, or lacks what was asked of it."""
