"""What a table's owner does: make a key, seal a table, grant it to an enclave, open results."""

from glovebox.owner.granting import grant
from glovebox.owner.keys import keygen
from glovebox.owner.opening import open
from glovebox.owner.sealing import seal

__all__ = ["grant", "keygen", "open", "seal"]
