"""Decides, on each run and from labels, which workers may have a share of which product."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array
from glovebox.enclave import policy
from glovebox.enclave.executor import Multiply
from glovebox.enclave.memory import Lease, Memory
from glovebox.enclave.planner import Plan
from glovebox.enclave.planner.sharing import Product, tiles
from glovebox.enclave.policy import Label
from glovebox.enclave.shares.exchange import WrongAnswer, exchange
from glovebox.enclave.shares.links import Link, Links, Workers
from glovebox.enclave.shares.outliers import multiply
from glovebox.enclave.shares.weights import WeightCache
from glovebox.enclave.stopping import Stop
from glovebox.wire.codec import NoRoomError


class Route(NamedTuple):
    product: Product
    # Which operand has no label, so that workers may see it. The right one, if neither has.
    plain: int | None
    # The keys that all its grants name. None if it has no label.
    allowed: frozenset[str] | None

    @property
    def workers(self) -> int:
        return 3 if self.plain is None else 2

    @property
    def reason_to_stay(self) -> str | None:
        """Why it must be computed in the enclave, whichever workers are up."""
        if not self.product.pays(self.plain):
            return f"it is too small to pay with {self.workers} workers"
        if self.product.role and self.plain != 1:
            return "a layer or a gradient is shared only if its right operand is plain"
        if self.allowed is not None and len(self.allowed) < self.workers:
            return f"it needs {self.workers} workers, and its grants allow {len(self.allowed)}"
        return None


def routes(plan: Plan, inputs: Sequence[Label], carried: int) -> list[Route]:
    """Labels come from the program as sent. In a loop they are its fixed point."""
    sides = [side for product in plan.products for side in product.origins]
    probed = plan.program._replace(outputs=(*plan.program.outputs, *itertools.chain(*sides)))
    labels = iter(policy.propagate(probed, inputs, carried)[len(plan.program.outputs) :])
    found = []
    for product in plan.products:
        left, right = (policy.join([next(labels) for _ in side]) for side in product.origins)
        named = [frozenset(account.grant.policy.workers) for account in left | right]
        plain = 1 if not right else 0 if not left else None
        found.append(Route(product, plain, frozenset.intersection(*named) if named else None))
    return found


class Router:
    """One connection's use of workers. Nothing that it decides or says depends on a secret."""

    def __init__(self, workers: Workers, memory: Memory, stop: Stop) -> None:
        self._memory, self._stop = memory, stop
        self._links = Links(workers)
        self._weights = WeightCache(memory)
        self._troubles: dict[str, bool] = {}  # For each, whether the host has been told.

    def explain(self, plan: Plan, inputs: Sequence[Label], carried: int) -> list[str]:
        """A line for each product that is large enough to leave."""
        lines = []
        for route in self._routes(plan, inputs, carried):
            links = self._links.usable(route.allowed)[: route.workers]
            where = "leaves for " + ", ".join(link.address for link in links)
            if route.reason_to_stay:
                where = f"stays: {route.reason_to_stay}"
            elif len(links) < route.workers:
                where = f"stays: it needs {route.workers} allowed workers, and has {len(links)} up"
            left, right = (
                f"{'plain' if side == route.plain else 'secret'} {list(shape)}"
                for side, shape in enumerate(route.product.shapes)
            )
            lines.append(f"{left} @ {right} {where}")
        return lines

    def bind(self, plan: Plan, inputs: Sequence[Label], carried: int) -> dict[int, Multiply]:
        """For a Frame: what computes each of the plan's products that may leave in this run."""
        return {
            index: functools.partial(self._multiply, route)
            for index, route in enumerate(self._routes(plan, inputs, carried))
            if not route.reason_to_stay
        }

    def warnings(self) -> list[str]:
        """What the host should be warned of, each thing once."""
        troubles, self._troubles = self._troubles, dict.fromkeys(self._troubles, True)
        return self._links.warnings() + [text for text, told in troubles.items() if not told]

    def close(self) -> None:
        self._weights.forget()

    def _routes(self, plan: Plan, inputs: Sequence[Label], carried: int) -> list[Route]:
        found = routes(plan, inputs, carried) if plan.products else []
        if not all(route.reason_to_stay for route in found):
            self._links.connect()
        return found

    def _multiply(
        self, route: Route, a: Array, b: Array, sources: Sequence[Array | None], out: Array
    ) -> bool:
        lease = None
        if self._choose_links(route):
            try:
                lease = Lease(self._memory, route.product.scratch)
            except NoRoomError:
                self._troubles.setdefault("the enclave lacks the memory for shares", False)
        if not lease:
            return False
        source = None if route.plain is None else sources[route.plain]
        a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
        if route.plain == 0:
            a, b, out = b.mT, a.mT, out.mT
        for matrix in np.ndindex(out.shape[:-2]):
            for rows, inner, columns in itertools.product(*map(tiles, a.shape[-2:] + b.shape[-1:])):
                self._stop.check()
                x, y = a[matrix][rows, inner], b[matrix][inner, columns]
                self._tile(route, x, y, source, inner.start > 0, out[matrix][rows, columns])
        return True

    def _tile(
        self, route: Route, a: Array, b: Array, source: Array | None, add: bool, out: Array
    ) -> None:
        try:
            links = self._choose_links(route)
            if not links or not exchange(links, self._weights, a, b, source, add, out):
                out[...] = multiply(a, b, out) if add else multiply(a, b)
                if links and not any(link.failure for link in links):
                    self._troubles.setdefault("a plain operand is too uneven for shares", False)
        except WrongAnswer as wrong:
            self._links.workers.banned.update(link.fingerprint for link in wrong.links)
            names = " and ".join(f"{link.address} (key {link.fingerprint})" for link in wrong.links)
            raise policy.WorkerFault(
                f"a wrong product came from the worker at {names}. The enclave will not use that "
                "key again. No result was kept and the grants still hold, so repeat the call"
            ) from None

    def _choose_links(self, route: Route) -> list[Link]:
        """Enough distinct workers that all the grants name, or none."""
        links = self._links.usable(route.allowed)
        return links[: route.workers] if len(links) >= route.workers else []
