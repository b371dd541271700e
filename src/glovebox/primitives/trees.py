"""The kernels of boosted trees. Column c of a binned row is byte c % 4 of its word c // 4."""

import numpy as np

from glovebox.core.expr import Expr
from glovebox.core.op import Batched, Op, RowAxes
from glovebox.core.threads import thread_count
from glovebox.core.types import FLOAT32, FLOAT64, INT32, Array, Shape, TensorType, require
from glovebox.primitives import compiled
from glovebox.primitives.compiled import Compiled


class _OnBinnedRows(Compiled):
    """Its first input is int32 [rows, words]. All inputs may share further leading axes."""

    def rows_of(self, binned: TensorType) -> Shape:
        fits = binned.dtype == INT32 and len(binned.shape) > 1 and 0 < binned.shape[-1] < 2**20
        require(fits, f"binned rows must be int32 [rows, words], not {binned}")
        return binned.shape[:-1]

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        return self(*[x.spread(shape[0]) for x in inputs])


class TreeHistogram(_OnBinnedRows, name="tree_histogram"):
    """The sums of each row's two terms, by its node and each column's bin.

    That is float64 [nodes, columns, max(bins), 2]. A node or a bin out of range adds nothing.
    """

    nodes: int
    bins: tuple[int, ...]

    def infer(self, binned: TensorType, node: TensorType, terms: TensorType) -> TensorType:
        rows, columns = self.rows_of(binned), len(self.bins)
        require(node == TensorType(rows, INT32), f"the nodes must be int32 {rows}, not {node}")
        require(terms == TensorType((*rows, 2), FLOAT32), "each row needs two float32 terms")
        require(0 < columns <= 4 * binned.shape[-1], "a word holds four columns")
        require(0 < min(self.bins) <= max(self.bins) <= 256, "a column has 1 to 256 bins")
        require(0 < self.nodes <= 2**20, "there must be 1 to 2**20 nodes")
        return TensorType((*rows[:-1], self.nodes, columns, max(self.bins), 2), FLOAT64)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return out.size + inputs[1].size * (1 + sum(self.bins) // 16) * (8 + self.nodes) // 48

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        sizes = inputs[0].shape[-2], *out.shape[-4:-1], thread_count()
        return Op.scratch(self, out) + int(compiled.kernels.tree_histogram_bytes(*sizes))

    def kernel(self, binned: Array, node: Array, terms: Array, out: Array) -> None:
        for i in np.ndindex(node.shape[:-1]):
            own = binned[i], node[i], terms[i]
            compiled.kernels.tree_histogram(*own, self.bins, out[i], thread_count())


class TreeLeaves(_OnBinnedRows, name="tree_leaves"):
    """The leaf that each row reaches in each of some full trees, as [rows, trees].

    `columns` [trees, nodes] and `sets` [trees, nodes, words] are in heap order. A row goes right if
    the set has the bit of its bin. A column that is out of range reads bin 0.
    """

    def infer(self, *inputs: TensorType) -> TensorType:
        require(len(inputs) == 4, "it takes binned rows, columns, sets and leaves")
        rows, (columns, sets, leaves) = self.rows_of(inputs[0]), inputs[1:]
        fits = len(leaves.shape) > 1 and leaves.shape[:-2] == rows[:-1]
        require(fits and leaves.dtype.itemsize == 4, "the leaves must be 32-bit [trees, leaves]")
        *trees, count = leaves.shape
        require(count.bit_count() == 1 and count <= 2**20, "a full tree has 2**depth leaves")
        inner = TensorType((*trees, count - 1), INT32)
        require(columns == inner, f"the columns must be {inner}, not {columns}")
        fits = sets.dtype == INT32 and sets.shape[:-1] == inner.shape and 0 < sets.shape[-1] <= 8
        require(fits, "each inner node needs a set of 1 to 8 int32 words")
        return TensorType((*rows, trees[-1]), leaves.dtype)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return out.size * (1 + inputs[0].shape[-1] // 8 + inputs[3].shape[-1] // 32)

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        own: int = compiled.kernels.tree_leaves_bytes(inputs[0].shape[-1], thread_count())
        return Op.scratch(self, out) + own + sum(table.nbytes for table in inputs[1:])

    def kernel(self, binned: Array, *tables: Array, out: Array) -> None:
        for i in np.ndindex(binned.shape[:-2]):
            dense = (np.ascontiguousarray(table[i]).view(INT32) for table in tables)
            compiled.kernels.tree_leaves(binned[i], *dense, out[i].view(INT32), thread_count())

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        binned, *tables = inputs
        if len(shape) > 3 or any(table.by_row for table in tables):
            return super().batch(shape, *inputs)
        merged = binned.value.reshape(shape[0] * shape[1], binned.value.shape[-1])
        return self(merged, *[table.value for table in tables]).reshape(shape)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return [axis, None, None, None] if axis == len(out) - 2 else None


tree_leaves = TreeLeaves()
