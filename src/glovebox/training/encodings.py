"""Warns when a model meets rows that are encoded otherwise than those that it was trained on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from glovebox.core.graph import Node, ancestors
from glovebox.core.secret import Secret, node_of
from glovebox.ops.encodings import Encoding, sealed_encodings, warn, warn_of_mixing
from glovebox.ops.meaning import has_kind
from glovebox.rows.row_rules import operands
from glovebox.sealed.header import Header
from glovebox.training.column_order import Order, column_orders


class Preparation(NamedTuple):
    """How a model's data was made of tables' columns. It keeps no value alive."""

    encodings: tuple[Encoding, ...]
    # For each input: the order of its columns, and whether `Table.features` scaled its numbers.
    inputs: tuple[tuple[Order, bool], ...]


def preparation_of(data: Sequence[Secret]) -> Preparation:
    inputs = zip(column_orders(data), map(_is_scaled, data), strict=True)
    return Preparation(tuple(_encodings_in(data)), tuple(inputs))


class TrainedOn:
    """The encodings of the columns that a model's weights have learnt from."""

    def __init__(self, encodings: Iterable[Encoding] = ()) -> None:
        self._encodings = dict.fromkeys(encodings)
        # Encodings that a checkpoint's tables offer. It does not say which were used.
        self._assumed: set[Encoding] = set()
        self._orders: dict[Order, None] = {}
        # Each order, with whether its numbers were scaled by `Table.features`.
        self._scalings: set[tuple[Order, bool]] = set()

    @classmethod
    def tables(cls, headers: Iterable[Header]) -> "TrainedOn":
        """For weights that were restored, of which only the tables are known."""
        trained = cls(encoding for header in headers for encoding in sealed_encodings(header))
        trained._assumed.update(trained._encodings)
        return trained

    @classmethod
    def union(cls, parts: Iterable["TrainedOn"]) -> "TrainedOn":
        trained = cls()
        for part in dict.fromkeys(parts):
            trained._encodings.update(part._encodings)
            trained._assumed.update(part._assumed)
            trained._orders.update(part._orders)
            trained._scalings.update(part._scalings)
        return trained

    def copy(self) -> "TrainedOn":
        return TrainedOn.union([self])

    def add(self, data: Sequence[Secret]) -> None:
        self.add_prepared(preparation_of(data))

    def add_prepared(self, data: Preparation) -> None:
        self._encodings.update(dict.fromkeys(data.encodings))
        self._orders.update(dict.fromkeys(order for order, _ in data.inputs))
        self._scalings.update(data.inputs)

    def check(self, data: Sequence[Secret]) -> None:
        if self._encodings or self._orders:
            self.check_prepared(preparation_of(data))

    def check_prepared(self, data: Preparation) -> None:
        self._check_encodings(data.encodings)
        self._check_orders(data.inputs)

    def _check_orders(self, inputs: Iterable[tuple[Order, bool]]) -> None:
        by_columns = {tuple(sorted(order)): order for order in self._orders}
        for order, is_scaled in inputs:
            if order and order in self._orders:
                self._check_scaling(order, is_scaled)
            if order not in self._orders and (known := by_columns.get(tuple(sorted(order)))):
                found, wanted = next(p for p in zip(order, known, strict=True) if p[0] != p[1])
                warn(
                    "These columns are in another order than the model was trained on, so its "
                    f"outputs may be wrong: {', '.join(found)!r} stands where "
                    f"{', '.join(wanted)!r} stood. Name the columns in the same order each time."
                )

    def _check_scaling(self, order: Order, is_scaled: bool) -> None:
        if (order, is_scaled) not in self._scalings:
            ways = "as they are", "from table.features"
            warn(
                f"The model was trained on these columns {ways[not is_scaled]}, and now gets them "
                f"{ways[is_scaled]}, so its outputs may be wrong. Prepare them alike each time."
            )

    def _check_encodings(self, encodings: Iterable[Encoding]) -> None:
        by_name: dict[str, list[Encoding]] = {}
        for known in self._encodings:
            by_name.setdefault(known.column, []).append(known)
        pairs = []
        for encoding in encodings:
            known_ways = by_name.get(encoding.column, [])
            if encoding.kind in ("range", "derived"):
                known_ways = [known for known in known_ways if known not in self._assumed]
            elif not known_ways and not any(map(encoding.related, self._encodings)):
                # Under another name, only public category names can show that it is alike.
                known_ways = [known for known in self._encodings if known.kind == encoding.kind]
            if known_ways and not any(map(encoding.matches, known_ways)):
                pairs.append((known_ways[0], encoding))
        warn_of_mixing(
            pairs,
            "These rows are not encoded as those that the model was trained on, so its outputs "
            "may be wrong.",
        )


def _is_scaled(secret: Secret) -> bool:
    return any(encoding.kind != "categories" for encoding in _encodings_in([secret]))


def _encodings_in(data: Sequence[Secret]) -> list[Encoding]:
    def follow(node: Node) -> Sequence[Node]:
        """Categories that were numbered anew no longer have their sources' numberings."""
        return () if has_kind(Secret(node), "category") else operands(node)

    meanings = dict.fromkeys(node.meaning for node in ancestors(map(node_of, data), follow))
    return list(dict.fromkeys(e for meaning in meanings if meaning for e in meaning.encodings))
