"""A Keras model's training step for one row, as a private run takes it."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import keras

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core import tree
from glovebox.core.autodiff import full
from glovebox.core.graph import Alias, Node, ancestors
from glovebox.core.secret import Secret, node_of, placeholder, type_of
from glovebox.core.types import require
from glovebox.errors import UnsupportedError
from glovebox.keras.data import Batches, Data
from glovebox.keras.row_independence import not_a_sum, require_separable
from glovebox.keras.sparse import is_zeros
from glovebox.keras.state import State, refs
from glovebox.keras.steps import Steps
from glovebox.keras.training import gradients_of
from glovebox.ops.index import ScatterAdd, scatter_add
from glovebox.rows.row_rules import operands
from glovebox.tensorflow.variables import Variables
from glovebox.training.private import OneRow, Privacy, PrivateRun


class _RowStep:
    """The step for a `row` of placeholders. It depends on the model alone, and so is kept."""

    def __init__(self, model: Any, steps: Steps, data: Data) -> None:
        optimizer = model.optimizer
        scaling = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if scaling or optimizer.loss_scale_factor:
            raise UnsupportedError("a scaled loss changes what clip_norm means; do not scale it")
        require_separable(model, steps, data)
        self.row = list(map(placeholder, data.batch_types(1), data.categories))
        loss, variables = steps.loss(data, self.row)
        found = gradients_of(loss, model.trainable_weights, variables)
        by_row = _depending([g for g in found if g is not None], [node_of(x) for x in self.row])

        self.means: list[Secret] = []
        self.gradients: list[Secret] = []
        for place, gradient in enumerate(found):
            if gradient is not None and node_of(gradient) in by_row:
                own, shared = _split(gradient, by_row)
                self.gradients.append(own)
                self.means.append(placeholder(type_of(own)))
                found[place] = functools.reduce(operator.add, shared, self.means[-1])
        require(self.gradients, "no trainable weight has a gradient that depends on the rows")
        steps.update(found, variables)

        metrics = set(refs(model.metrics_variables))
        self.metrics = [ref for ref in variables.written if ref in metrics]
        self.figures = [_added(variables, ref) for ref in self.metrics]
        self.held = [ref for ref in variables.versions if ref not in self.metrics]
        self.written = set(variables.written)
        self.old = [variables.versions[ref][0] for ref in self.held]
        self.new = [variables.written.get(ref, variables.versions[ref][0]) for ref in self.held]


class PrivateTraining:
    """Making one only prepares. `begin` spends the budget."""

    def __init__(
        self, runtime: Runtime, model: Any, steps: Steps, state: State, data: Data
    ) -> None:
        self._runtime, self._state, self._row = runtime, state, OneRow(runtime, data.secrets)
        key = "private", data.signature(1), data.categories
        self._step: _RowStep = steps.cached(key, lambda: _RowStep(model, steps, data))
        # What `fit` runs between the steps and after them, which must not fail once it has paid.
        actions = map(steps.action, ("reset_metrics", "get_metrics_result", "finalize"))
        self._spare = sum(3 * action.variable_bytes + 2 * action.footprint for action in actions)

    def begin(self, privacy: Privacy, batches: Batches, epochs: int) -> None:
        step = self._step
        given = {node_of(old): new for old, new in zip(step.row, self._row.values, strict=True)}
        new, gradients, figures = _substituted([step.new, step.gradients, step.figures], given)
        self._run = PrivateRun(
            self._runtime.session,
            self._row,
            list(zip(step.old, new, strict=True)),
            list(zip(step.means, gradients, strict=True)),
            figures,
            self._state.handles(step.held),
            privacy,
            batches.size / self._row.rows,
            batches.steps * epochs,
            self._spare,
        )
        self.steps_per_crossing = self._run.steps_per_crossing

    def advance(self, steps: int) -> None:
        runtime, state, step = self._runtime, self._state, self._step
        new, figures = self._run.advance(steps, state.handles(step.held))
        moved = {r: h for r, h in zip(step.held, new, strict=True) if r in step.written}
        state.advance(list(moved), list(moved.values()))
        pairs = zip(state.handles(step.metrics), figures, strict=True)
        totals = runtime.handles(
            [runtime.stored(old) + runtime.stored(more) for old, more in pairs]
        )
        state.advance(step.metrics, totals)

    def label(self) -> Handle:
        (handle,) = self._runtime.handles([self._runtime.stored(self._row.columns[0])[:0].sum()])
        return handle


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


def _added(variables: Variables, ref: Any) -> Secret:
    """What one row adds to a metric's variable."""
    old, new = variables.versions[ref][0], variables.written[ref]
    values, updates = _terms(node_of(new))
    rest = [Secret(node) for node in values if node is not node_of(old)]
    total = functools.reduce(operator.add, rest, full(type_of(old), 0))
    for node in updates:
        total = scatter_add(total, *map(Secret, node.inputs[1:]))
    if len(rest) != len(values) - 1 or node_of(total) in _depending([total], [node_of(old)]):
        raise not_a_sum(ref)
    return total
