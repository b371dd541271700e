"""What a table's owner does: make a key, draft a schema, seal a table, grant it, open results."""

from glovebox.owner.granting import grant
from glovebox.owner.keys import keygen
from glovebox.owner.opening import open
from glovebox.owner.schemas.drafting import schema
from glovebox.owner.sealing import seal

__all__ = ["grant", "keygen", "open", "schema", "seal"]
