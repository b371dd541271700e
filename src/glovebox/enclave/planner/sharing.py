"""Which products are large enough to be worth offloading to workers. Only shapes decide that."""

from typing import NamedTuple

from glovebox.core.program import Program
from glovebox.core.types import FLOAT32, Shape, TensorType
from glovebox.primitives.product import Matmul

# The longest side of an offloaded tile. Rounding errors grow with the root of the inner size.
TILE = 4096

# What secret sharing costs the enclave, in the units of `Op.cost`: for a tile, and for each element
# of its two operands (a plain one second) and its result. A plain one is expected to be used again.
_TILE_COST = 1_500_000
_COSTS_ONE_SECRET = (9, 1, 16)
_COSTS_TWO_SECRETS = (15, 15, 24)


class Product(NamedTuple):
    """A matrix product that can be offloaded."""

    shapes: tuple[Shape, Shape]
    # For each operand, the values of the program as sent that it stands for.
    origins: tuple[list[int], list[int]]
    role: int = 0  # See `Matmul`.

    @property
    def tile(self) -> Shape:
        """The rows, inner size and columns of its largest tile."""
        (*_, rows, inner), (*_, columns) = self.shapes
        return tuple(_tile_size(size) for size in (rows, inner, columns))

    @property
    def scratch(self) -> int:
        """Bytes for a tile: four results and, to find a cheater, three copies of each operand."""
        m, k, n = self.tile
        return 4 * (3 * (m * k + k * n) + 4 * m * n)

    def pays(self, plain: int | None) -> bool:
        """Whether the enclave saves work, if that operand is plain or neither is."""
        m, k, n = self.tile[:: -1 if plain == 0 else 1]
        a, b, out = (TensorType(shape, FLOAT32) for shape in [(m, k), (k, n), (m, n)])
        each = _COSTS_TWO_SECRETS if plain is None else _COSTS_ONE_SECRET
        shared = _TILE_COST + sum(x.size * c for x, c in zip((a, b, out), each, strict=True))
        return Matmul().cost(out, a, b) > shared


def can_offload(a: TensorType, b: TensorType) -> bool:
    """Shares keep about 11 bits of a product, too few for a request for float64."""
    product = Product((a.shape, b.shape), ([], []))
    return a.dtype == FLOAT32 and any(map(product.pays, (0, 1)))


def trace_back(
    program: Program, types: list[TensorType], numbers: dict[int, int], values: list[int]
) -> list[Product]:
    """The products that `simplify` numbered `values`. It may have made one out of several."""
    sides: dict[int, tuple[list[int], list[int]]] = {value: ([], []) for value in values}
    products = {}
    for old, new in numbers.items():
        if new in sides:
            op, (a, b) = program.instructions[old - len(program.inputs)]
            sides[new][0].append(a)
            sides[new][1].append(b)
            role = op.role if isinstance(op, Matmul) else 0
            products[new] = Product((types[a].shape, types[b].shape), sides[new], role)
    return [products[value] for value in values]


def tiles(size: int) -> list[slice]:
    step = _tile_size(size)
    return [slice(start, start + step) for start in range(0, size, step)]


def _tile_size(size: int) -> int:
    return -(-size // max(1, -(-size // TILE)))
