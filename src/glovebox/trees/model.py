"""All that a fit leaves behind, and what it predicts for rows."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.client.workspace import working
from glovebox.core.graph import Stored, Streamed, ancestors
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import INT32
from glovebox.errors import UnsupportedError
from glovebox.nn.activations import sigmoid, softmax
from glovebox.ops.elementwise import isnan
from glovebox.ops.encodings import warn
from glovebox.ops.order import argmax
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.rows.collect import collect
from glovebox.rows.feed import Feed
from glovebox.rows.row_rules import operands
from glovebox.rows.rowwise import RowWise
from glovebox.trees.bins import Bins
from glovebox.trees.classes import Classes
from glovebox.trees.forest import Forest
from glovebox.trees.inputs import Features, read_features, runtime_among


@dataclass(frozen=True, eq=False)
class FittedModel:
    runtime: Runtime
    # Those of the columns, or None for a matrix.
    names: tuple[str, ...] | None
    bins: Bins
    forest: Forest
    # None for a regressor.
    classes: Classes | None
    # float32 [rounds], if there was an evaluation set.
    losses: Secret | None = None
    # A value with the table's label, to seal private trees under, as they have none.
    label: Handle | None = None

    def __deepcopy__(self, memo: object) -> Self:
        """It never changes, so a copy of an estimator can share it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("fitted trees cannot be pickled. Use save(path), or to_xgboost()")

    def read(self, x: Any) -> Features:
        features = read_features(x, self.names, self.runtime)
        if self.names is None and features.names is not None and runtime_among(x) is None:
            warn(
                "The model was fitted on a matrix, so these columns are taken by position and as "
                "they are, and their names are not checked. Fit on a Table, as "
                "table.loc[:, columns], or give an array that is prepared as that matrix was."
            )
        return features

    def expression(self, features: Features) -> Secret:
        """float32 [rows, outputs]: the margins, row by row. They carry no mask."""
        return self.forest.margins(self.bins.apply(features))

    def margins(self, features: Features) -> Secret:
        """As `expression`, but safe to use whole.

        Streamed rows are computed in chunks whenever they are used, and resident ones are not. So
        if those are too many for one program, they are computed in chunks now.
        """
        margins, session = self.expression(features), self.runtime.session
        node = node_of(margins)
        node.runtime = self.runtime
        if node.streamed:
            return margins
        plan = RowWise([margins])
        if plan.rows * plan.row_bytes <= session.sizes.chunk:
            return margins
        with working(session):
            (handle,) = self.runtime.handles(collect(Feed(self.runtime, plan)))
        return self.runtime.cached(node, handle)


def probabilities(margins: Secret) -> Secret:
    """float32 [rows, classes]."""
    if margins.shape[1] > 1:
        return softmax(margins)
    return sigmoid(concatenate([-margins, margins], axis=1))


def class_numbers(margins: Secret) -> Secret:
    """int32 [rows]: the likeliest class, the first of those that tie, or -1 for NaN."""
    best = argmax(margins, 1) if margins.shape[1] > 1 else margins[:, 0] > 0
    return where(isnan(margins[:, 0]), -1, best.astype(INT32))


def table_label(features: Features) -> Handle | None:
    """A value with the label of a sealed table that the rows come from. This cannot fail."""
    for node in ancestors(map(node_of, features.parts), operands):
        if isinstance(node.op, Stored | Streamed) and node.op.source and node.op.source.names:
            label: Handle = node.op.source.names.label
            return label
    return None
