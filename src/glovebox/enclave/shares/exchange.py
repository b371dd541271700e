"""One tile of a product: shares out, answers in, and the check."""

from collections.abc import Sequence

import numpy as np

from glovebox.core.types import INT32, Array
from glovebox.enclave.shares import arithmetic, outliers, passes
from glovebox.enclave.shares.arithmetic import Split
from glovebox.enclave.shares.links import Link
from glovebox.enclave.shares.weights import WeightCache
from glovebox.wire import codec
from glovebox.wire.products import ProductRequest


class WrongAnswer(Exception):
    """Whether this is raised, and for whom, depends only on what those workers were sent and said.

    A sum that is wrong modulo 2^32 is wrong as an integer, whatever the secret, and is caught.
    """

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links


def exchange(
    links: Sequence[Link],
    weights: WeightCache,
    a: Array,
    b: Array,
    source: Array | None,
    add: bool,
    out: Array,
) -> bool:
    """Write `a @ b` to `out`, or `add` it. Two workers see `b` itself; three see only shares.

    `source` is an array that never changes and of which `b` is a view, if there is one. Returns
    False, with `out` untouched, if a link failed or a plain `b` is too uneven to be rounded. After
    WrongAnswer, `out` must not be used.
    """
    count, a, ordered = len(links), arithmetic.in_order(a), arithmetic.in_order(b)
    name = weights.name(ordered, source if ordered is b else None) if count == 2 else None
    right, scales = None, weights.find(name) if name else None
    if not scales or not (scales.is_noisy or all(name in link.held for link in links)):
        right, scales = arithmetic.split_right(ordered, 1 if name else count, None if name else a)
    if name and scales.is_noisy:  # Only a plain operand decides this.
        weights.keep(name, scales)
        return False
    left, bounds, local = arithmetic.split_left(a, scales, count)
    flipped = passes.is_transposed(out)  # Workers answer in the order that `out` has in memory.
    _send(links, left, right, name, flipped)
    if name and right:
        weights.keep(name, scales)
    replies = [link.receive(out.nbytes) for link in links]
    if any(link.failure for link in links):
        return False
    answers, expected = [], (INT32, out.T.shape if flipped else out.shape)
    for link, reply in zip(links, replies, strict=True):
        if not isinstance(reply, np.ndarray) or (reply.dtype, reply.shape) != expected:
            raise WrongAnswer([link])
        answers.append(reply.T if flipped else reply)

    terms = outliers.product(a, ordered, local, flipped)
    wrong = (arithmetic.combine(answers, bounds, scales, terms, add, out) != left.checksums).any(0)
    if not wrong.any():
        return True
    weights.forget()  # A failed check tells workers about the vectors, so none is used again.
    row = int(wrong.argmax())
    sides = left.whole(), (right or arithmetic.split_right(ordered, 1)[0]).whole()
    guilty = []
    for worker, (link, answer) in enumerate(zip(links, answers, strict=True)):
        held = [side.held_by(worker, count) for side in sides]
        if not np.array_equal(answer[row], arithmetic.expected_row(held[0], held[1], row)):
            guilty.append(link)
    if not guilty:  # Then the fault is our own, and may depend on a secret.
        raise ArithmeticError
    raise WrongAnswer(guilty)


def _send(
    links: Sequence[Link], left: Split, right: Split | None, name: bytes | None, flipped: bool
) -> None:
    """The last share never exists whole: each block goes to its holders as soon as it is made."""
    # The right operand comes first, as the left one's checksums are made from its own.
    sides = {"right": right, "left": left} if right else {"left": left}
    holders: dict[str, list[Link]] = {side: [] for side in sides}
    seeded = []
    for worker, link in enumerate(links):
        operands = {}
        for side, split in sides.items():
            if side == "left" or name not in link.held:
                operands[side] = shares = split.outline().held_by(worker, len(links))
                if any(isinstance(part, np.ndarray) for part in shares.parts):
                    holders[side].append(link)
        request = ProductRequest(name=name, flipped=flipped, **operands)
        if any(link in found for found in holders.values()):
            link.begin(request)
        else:
            seeded.append((link, request))
    for side, split in sides.items():
        for block in split.last_share():
            for link in holders[side]:
                link.send([codec.raw(block)])
    # Seeds-only workers start last: they end no later for it, and may share the enclave's machine.
    for link, request in seeded:
        link.begin(request)
