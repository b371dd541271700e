"""A model's training step for one row, split into the parts that a private run takes."""

import functools
import operator
from collections.abc import Mapping, Sequence

from glovebox.core import tree
from glovebox.core.autodiff import full
from glovebox.core.graph import Alias, Node, ancestors
from glovebox.core.secret import Secret, node_of, placeholder, type_of
from glovebox.core.types import require
from glovebox.primitives.index import ScatterAdd, scatter_add
from glovebox.rows.row_rules import operands
from glovebox.training.batches import Dataset
from glovebox.training.row_independence import KERAS_REMEDY, not_a_sum, require_independent_rows
from glovebox.training.sparse import is_zeros
from glovebox.training.steps import Trainable
from glovebox.training.variables import Variable, VariableTape


class PerExampleStep:
    """Recorded on placeholders, so it serves any data of the same types and can be cached.

    The row's `gradients` are clipped and averaged with noise. The optimizer is given those `means`,
    and turns the `old` values of the `variables` into `new` ones. Each of the `metrics` grows by
    its entry in `increments` for each row. `remedy` is told to a user whose model mixes rows.
    """

    def __init__(self, model: Trainable, data: Dataset, remedy: str = KERAS_REMEDY) -> None:
        require_independent_rows(model, data, remedy)
        self._row = data.placeholders(1)
        loss, tape = model.loss(data, self._row)
        found = tape.gradients(loss, model.weights)
        by_row = _depending([g for g in found if g is not None], list(map(node_of, self._row)))

        self.means: list[Secret] = []
        self.gradients: list[Secret] = []
        for place, gradient in enumerate(found):
            if gradient is not None and node_of(gradient) in by_row:
                own, public = _split(gradient, by_row)
                self.gradients.append(own)
                self.means.append(placeholder(type_of(own)))
                found[place] = functools.reduce(operator.add, public, self.means[-1])
        require(self.gradients, "no trainable weight has a gradient that depends on the rows")
        model.update(found, tape)

        metrics = set(model.metrics)
        self.metrics = [variable for variable in tape.written if variable in metrics]
        self.increments = [_increment(tape, variable) for variable in self.metrics]
        self.variables = [variable for variable in tape.versions if variable not in self.metrics]
        self.written = set(tape.written)
        self.old = list(map(tape.first, self.variables))
        self.new = [tape.written.get(v, tape.first(v)) for v in self.variables]

    def on(self, row: Sequence[Secret], fixed: Mapping[Variable, Secret]) -> list[list[Secret]]:
        """`new`, `gradients` and `increments`, for these values of the row and of variables."""
        given = {node_of(old): new for old, new in zip(self._row, row, strict=True)}
        pairs = zip(self.variables, self.old, strict=True)
        given |= {node_of(old): fixed[variable] for variable, old in pairs if variable in fixed}
        return _substituted([self.new, self.gradients, self.increments], given)


def _substituted(outputs: list[list[Secret]], given: dict[Node, Secret]) -> list[list[Secret]]:
    """The outputs, recorded again with other values in place of some placeholders."""
    for node in ancestors([node_of(y) for y in tree.leaves(outputs)], operands):
        if any(part in given for part in operands(node)):
            inputs = [given[part] if part in given else Secret(part) for part in operands(node)]
            given[node] = inputs[0] if isinstance(node.op, Alias) else node.op(*inputs)
    return [[given.get(node_of(y), y) for y in group] for group in outputs]


def _depending(outputs: Sequence[Secret], sources: Sequence[Node]) -> set[Node]:
    found = set(sources)
    for node in ancestors([node_of(y) for y in outputs], operands):
        if not found.isdisjoint(operands(node)):
            found.add(node)
    return found


def _terms(node: Node) -> tuple[list[Node], list[Node]]:
    """The values that a node adds up, and the updates of rows that it adds to them."""
    stack, values, updates = [node], [], []
    while stack:
        node = stack.pop()
        alike = all(part.type == node.type for part in node.inputs)
        if getattr(node.op, "name", None) == "add" and alike:
            stack += node.inputs
        elif isinstance(node.op, Alias | ScatterAdd):
            stack.append(node.inputs[0])
            updates += [node] * isinstance(node.op, ScatterAdd)
        elif not is_zeros(node):
            values.append(node)
    return values, updates


def _split(gradient: Secret, by_row: set[Node]) -> tuple[Secret, list[Secret]]:
    """The row's own part, and public terms, such as a regularizer's, which need no noise."""
    values, updates = _terms(node_of(gradient))
    if all(node in by_row for node in values):
        return gradient, []
    own = [Secret(node) for node in values if node in by_row]
    total = functools.reduce(operator.add, own) if own else full(type_of(gradient), 0)
    for node in updates:
        total = scatter_add(total, *map(Secret, node.inputs[1:]))
    return total, [Secret(node) for node in values if node not in by_row]


def _increment(tape: VariableTape, metric: Variable) -> Secret:
    """What one row adds to a metric's variable."""
    old = tape.first(metric)
    values, updates = _terms(node_of(tape.written[metric]))
    rest = [Secret(node) for node in values if node is not node_of(old)]
    total = functools.reduce(operator.add, rest, full(type_of(old), 0))
    for node in updates:
        total = scatter_add(total, *map(Secret, node.inputs[1:]))
    if len(rest) != len(values) - 1 or node_of(total) in _depending([total], [node_of(old)]):
        raise not_a_sum(metric)
    return total
