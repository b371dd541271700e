"""What a table's owner does: make a key, draft a schema, seal, grant, approve, open and score.

`mock` is here too, though it is for the analyst.
"""

from glovebox.owner.approving import approve
from glovebox.owner.granting import grant
from glovebox.owner.keys import keygen
from glovebox.owner.mocking.tables import mock
from glovebox.owner.opening import open
from glovebox.owner.schemas.drafting import schema
from glovebox.owner.scoring.scores import score
from glovebox.owner.sealing import seal

__all__ = ["approve", "grant", "keygen", "mock", "open", "schema", "score", "seal"]
