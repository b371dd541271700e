"""What the grants behind a table still allow."""

from dataclasses import dataclass

from glovebox.core.graph import Stored, Streamed, ancestors
from glovebox.core.secret import node_of
from glovebox.frame.relation import Relation
from glovebox.rows.row_rules import operands


@dataclass(frozen=True)
class Budget:
    """What a table's grant still lets back to the host. Anything, or so many more bytes.

    `epsilon` and `delta` are what private runs can still spend. An open grant needs none. A table
    that comes from several sealed ones has the least of their budgets.

    If the grant protects persons, `person` names the column that tells them apart, and at most
    `max_rows` rows of each count. Otherwise it protects rows, and these are None and 1.
    """

    open: bool
    reveal_bytes: int
    epsilon: float = 0.0
    delta: float = 0.0
    person: str | None = None
    max_rows: int = 1


def budget_of(relation: Relation) -> Budget:
    sources = [node.op for node in ancestors(map(node_of, relation.secrets), operands)]
    stored = [op.handle for op in sources if isinstance(op, Stored)]
    streamed = [op.source.handle for op in sources if isinstance(op, Streamed)]
    left = relation.runtime.session.budget(list(dict.fromkeys([*stored, *streamed])))
    person, max_rows = left.unit
    return Budget(left.bytes is None, left.bytes or 0, *left.privacy, person or None, max_rows)
