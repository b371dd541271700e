"""Answers one enclave connection's requests. There is one kind: multiply these shares."""

from types import ModuleType
from typing import Any

from glovebox.core.types import INT32, Shape, require
from glovebox.enclave.memory import Lease, Memory
from glovebox.enclave.planner.sharing import TILE
from glovebox.enclave.shares.arithmetic import SEED_SIZE, Shares
from glovebox.enclave.shares.weights import MAX_WEIGHTS
from glovebox.errors import EnclaveError, Error, ShapeError
from glovebox.wire import codec
from glovebox.wire.codec import Message, NoRoomError
from glovebox.wire.products import Operand, ProductReply, ProductRequest
from glovebox.worker import ring

# The most that a product holds at once for each element of its operands and of its result.
_BYTES_PER_ELEMENT = 32
_NAME_SIZE = 32


class WorkerSession:
    """Plain weights are cached by name. Each reply lists them, so the enclave can skip them."""

    def __init__(self, xp: ModuleType, memory: Memory) -> None:
        self._xp, self._memory = xp, memory
        # The most recently used comes last.
        self._weights: dict[bytes, tuple[ring.Factor, Lease]] = {}
        self._incoming: Lease | None = None

    def admit(self, size: int) -> bool:
        """Whether there is room for a request's arrays, beside the weights that it may name."""
        try:
            self._incoming = Lease(self._memory, size)
        except NoRoomError:
            self._incoming = None
        return self._incoming is not None

    def answer(self, message: Message) -> Message:
        incoming, self._incoming = self._incoming, None
        try:
            if incoming is None:
                raise MemoryError
            product = self._multiply(request := ProductRequest.parse(message))
            product = product.T if request.flipped else product
            product = ring.to_host(self._xp.ascontiguousarray(product))
            return ProductReply(product, list(self._weights)).to_message()
        except (MemoryError, NoRoomError):
            self._weights.clear()
            return codec.encode_error(NoRoomError("the worker lacks the memory; raise --memory"))
        except Error as error:
            return codec.encode_error(error)

    def stop(self) -> None:
        """A request is one product, which cannot be cut short."""

    def end_request(self) -> None:
        self._incoming = None

    def close(self) -> None:
        self._weights.clear()

    def _multiply(self, request: ProductRequest) -> Any:
        xp, name, left = self._xp, request.name, _shares(request.left)
        require(len(name or "") <= _NAME_SIZE, "malformed name")
        cached = self._weights.pop(name, None) if name else None
        if name and not cached and not request.right:
            raise EnclaveError("this connection holds no such weight")
        right = None if cached else _shares(request.right)
        size = cached[0].whole.shape if cached else right and _matrix_shape(right)
        assert size
        (m, k), (inner, n), parts = _matrix_shape(left), size, 1 if name else 2
        require(k == inner, "the shapes do not match")
        require(all(len(x.parts) == parts for x in (left, right) if x), "malformed shares")
        scratch = self._reserve(_BYTES_PER_ELEMENT * (m * k + m * n + (0 if cached else k * n)))

        a = [xp.asarray(left.expand(i)) for i in range(parts)]
        b = [xp.asarray(right.expand(i)) for i in range(parts)] if right else []
        if not name:
            # Over three workers, these are all nine products of a left part and a right one.
            first = ring.multiply(xp, a[0], ring.prepare(xp, b[0] + b[1]))
            return first + ring.multiply(xp, a[1], ring.prepare(xp, b[0]))
        factor = cached[0] if cached else ring.prepare(xp, b[0], maybe_small=True)
        product = ring.multiply(xp, a[0], factor)
        del scratch
        self._weights[name] = cached or (factor, self._reserve(factor.nbytes))
        # Weights take at most half of the memory, so that the next request finds room.
        while self._weights and (
            len(self._weights) > MAX_WEIGHTS
            or sum(f.nbytes for f, _ in self._weights.values()) > self._memory.limit // 2
        ):
            self._drop_oldest()
        return product

    def _reserve(self, size: int) -> Lease:
        while self._weights and size > self._memory.limit - self._memory.used:
            self._drop_oldest()
        return Lease(self._memory, size)

    def _drop_oldest(self) -> None:
        del self._weights[next(iter(self._weights))]


def _matrix_shape(shares: Shares) -> Shape:
    return shares.shape[::-1] if shares.transposed else shares.shape


def _shares(operand: Operand | None) -> Shares:
    if operand is None:
        raise ShapeError("malformed shares")
    parts, shape, transposed = operand
    require(len(shape) == 2 and 0 < min(shape) <= max(shape) <= TILE, f"a side is 1 to {TILE} long")
    for part in parts:
        if isinstance(part, bytes):
            require(len(part) == SEED_SIZE, "malformed seed")
        else:
            require((part.dtype, part.shape) == (INT32, shape), "malformed share")
    return Shares(parts, tuple(shape), transposed)
