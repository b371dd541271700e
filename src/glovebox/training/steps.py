"""A recorded step of a model, compiled to a loop over its variables in the enclave."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from glovebox.client.session import Handle
from glovebox.core import tree
from glovebox.core.secret import Secret, type_of
from glovebox.core.types import MAX_RANK, require
from glovebox.ops.origins import numbering_matters
from glovebox.training.batches import Dataset
from glovebox.training.loop import Loop
from glovebox.training.state import State
from glovebox.training.variables import Variable, VariableTape

# Given the carried and then the fixed inputs of a step's loop, it gives what `Loop.run` does.
RunLoop: TypeAlias = Callable[[list[Handle]], tuple[list[Handle], list[Handle]]]


class Trainable(Protocol):
    """What a front end says of a model, so that its gradients can be taken for it."""

    @property
    def weights(self) -> list[Variable]:
        """The variables to train."""

    @property
    def metrics(self) -> list[Variable]:
        """The variables in which metrics are accumulated."""

    def loss(self, data: Dataset, batch: Sequence[Secret]) -> tuple[Secret, VariableTape]:
        """Record the forward pass, the loss and the metrics for a batch of `data`."""

    def update(self, gradients: Sequence[Secret | None], tape: VariableTape) -> None:
        """Record the optimizer's update on the same tape, given a gradient for each weight."""


class Step:
    """Each run applies the writes on `tape` to `state`, and collects the Secrets in `outputs`.

    `batch` holds the placeholders for the data. A step is given batches that are ready, so it
    depends neither on where they come from nor on how many rows there are.
    """

    def __init__(
        self, state: State, tape: VariableTape, batch: Sequence[Secret] = (), outputs: Any = None
    ) -> None:
        self._state = state
        self.written = list(tape.written)
        self.read = [variable for variable in tape.versions if variable not in tape.written]
        self._structure = tree.map_leaves(lambda leaf: leaf is not None, outputs)
        collected = [leaf for leaf in tree.leaves(outputs) if leaf is not None]
        require_spare_axis(collected, "outputs")
        self.loop = Loop(
            state.session,
            carried=[(tape.first(variable), new) for variable, new in tape.written.items()],
            scanned=batch,
            fixed=list(map(tape.first, self.read)),
            collected=collected,
        )
        # For each input, whether the step would go wrong if its categories were numbered otherwise.
        self.numbered = numbering_matters(batch, [*tape.written.values(), *collected])
        # Counted apart from the loop's footprint, as the variables may not be in the enclave yet.
        self.variable_bytes = sum(type_of(tape.first(v)).nbytes for v in tape.versions)
        self.output_types = self.pack(list(map(type_of, collected)))
        self.output_bytes = sum(type_of(y).nbytes for y in collected)

    def run(self, batches: Sequence[Handle] = ()) -> list[Handle]:
        """In one round trip: a step for each entry of the `batches`, or just one if there are none.

        Each output comes back with a first axis for the steps.
        """
        steps, count = batches[0].type.shape[0] if batches else 1, len(self.written)
        return self.run_with(
            lambda held: self.loop.run(steps, [*held[:count], *batches, *held[count:]])
        )

    def run_with(self, run_loop: RunLoop) -> list[Handle]:
        new, collected = run_loop(self._state.handles(self.written + self.read))
        self._state.advance(self.written, new)
        return collected

    def fixed(self) -> list[Handle]:
        """The values of the variables that it only reads."""
        return self._state.handles(self.read)

    def pack(self, values: Sequence[Any]) -> Any:
        """One value for each output, in the structure that the outputs were given in."""
        remaining = iter(values)
        return tree.map_leaves(lambda given: next(remaining) if given else None, self._structure)


def require_spare_axis(secrets: Iterable[Secret], what: str) -> None:
    """The batches of one round trip, and what its steps return, are stacked along a new axis."""
    rank = max((secret.ndim for secret in secrets), default=0)
    require(
        rank < MAX_RANK,
        f"a model's {what} can have at most {MAX_RANK - 1} axes, not {rank}, as batches are "
        "stacked along one more. Merge or drop axes with reshape",
    )
