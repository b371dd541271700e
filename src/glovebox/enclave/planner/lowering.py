"""Turns a program's instructions into tasks. By default, one calls the op's own kernel."""

import itertools
import math
from collections import Counter
from collections.abc import Collection

from glovebox.core import native as core
from glovebox.core.op import Op
from glovebox.core.program import Program
from glovebox.core.types import BOOL, TensorType
from glovebox.enclave.planner.fusion import Chains, single, translate
from glovebox.enclave.planner.layout import VIEWS, Layout
from glovebox.enclave.planner.sharing import can_offload
from glovebox.enclave.planner.tasks import Kind, Stage, Task
from glovebox.errors import UnsupportedError
from glovebox.primitives.index import (
    Gather,
    ObliviousGather,
    ObliviousScatterAdd,
    ScatterAdd,
    SliceAdd,
)
from glovebox.primitives.patches import Patches, PatchesAdd
from glovebox.primitives.product import Matmul
from glovebox.primitives.random import Uniform
from glovebox.primitives.reduce import Sum
from glovebox.primitives.shape import Concatenate, Reshape
from glovebox.primitives.squares import Squares

# With fewer channels, one product for each tap of a window would be too narrow.
_FEW_CHANNELS = 8
# Each tap of a window is a task, and one instruction must not make very many.
_MAX_TAPS = 128
# With so many uses, as in a recurrent layer, the second matrix of a product is packed just once.
_MANY_USES = 8
# So small a result cannot be split between threads, so a long product is summed from pieces.
_SMALL_RESULT, _LONG_PRODUCT, _PIECES = 1536, 8192, 8


def _in_pieces(a: Layout, b: Layout) -> list[Layout] | None:
    """The operands of one long product, as stacks along its inner axis."""
    (count, rows, inner), columns = a.shape, b.shape[2]
    if count > 1 or inner < _LONG_PRODUCT or inner % _PIECES:
        return None
    left = a.reshape((rows, _PIECES, inner // _PIECES))
    right = b.reshape((_PIECES, inner // _PIECES, columns))
    return [left.with_axes(left.axes[i] for i in (1, 0, 2)), right] if left and right else None


def _fits_a_step(table: Layout, ids: Layout) -> bool:
    """Whether a lookup fits a thread's scratch and is too short to tally: see native/oblivious/."""
    return min(table.shape[0], n := ids.type.size) <= 2048 and table.shape[0] < 2**30 and n < 2**16


class Lowering:
    """Every input has a block of its own number. `sizes` gives each block's bytes.

    With `sharing`, each product that can be offloaded is a call of its own, listed in `products`.
    """

    def __init__(
        self,
        program: Program,
        types: list[TensorType],
        native: bool,
        sharing: bool,
        guarded: Collection[int],
    ) -> None:
        self._guarded = set(guarded if native else ())
        self.sizes: list[int] = []
        self.stages: list[Stage] = []
        self.products: list[int] = []
        self._program, self._types, self._native, self._sharing = program, types, native, sharing
        self._layouts = list(map(self._new, program.inputs))
        self._chains = Chains(self.stages, self.sizes)
        self._copies: dict[Layout, Layout] = {}
        self._uses = Counter(
            itertools.chain(program.outputs, *[i.args for i in program.instructions])
        )
        self._last_user = {
            arg: value
            for value, (_, args) in enumerate(program.instructions, len(program.inputs))
            for arg in args
        }
        # Products deferred until their only user, which may accumulate them as they are computed.
        self._deferred: dict[int, Task] = {}

    def advance(self, count: int) -> None:
        """Emit all that the first `count` instructions need."""
        first = len(self._program.inputs)
        for value in range(len(self._layouts), first + count):
            op, args = self._program.instructions[value - first]
            self._layouts.append(self._lower(value, op, args))
        for block in list(self._deferred):
            self._materialize(block)
        self._chains.end_all()

    def outputs(self) -> list[Layout]:
        """Each output as a whole block."""
        found = [self._layouts[output] for output in self._program.outputs]
        return [x if not self.sizes[x.block] or self._is_whole(x) else self._copy(x) for x in found]

    def _lower(self, value: int, op: Op, args: tuple[int, ...]) -> Layout:
        type, operands = self._types[value], [self._layouts[arg] for arg in args]
        if not type.size:
            return self._new(type)
        guarded = [arg in self._guarded and self._types[arg].size > 0 for arg in args]
        allowed = op.constant_time(*guarded) if any(guarded) else op
        op = allowed or op
        if any(guarded):
            self._guarded.add(value)
        if isinstance(op, VIEWS):
            found = operands[0].view(op) or self._dense(operands[0]).view(op)
            assert found
            return found
        usable = self._native and all(self._types[arg].size for arg in args)
        product = None
        if self._sharing and isinstance(op, Matmul) and self._can_offload(value, operands):
            product = len(self.products)
            self.products.append(value)
        elif usable and (found := self._natively(value, op, args, operands)):
            return found
        if allowed is None:
            raise UnsupportedError(
                f"the op {op.name} has no constant-time kernel. Ask the owner for a grant with "
                "--allow-timing"
            )
        operands = [x if x.is_simple else self._dense(x) for x in operands]
        return self._emit(Task(op, operands, [self._new(type)], product=product))

    def _can_offload(self, value: int, operands: list[Layout]) -> bool:
        """Not a convolution: its patches, many times the size of its input, would be built."""
        patches = any(not x.is_simple and x.type.nbytes > self.sizes[x.block] for x in operands)
        large = can_offload(operands[0].type, operands[1].type)
        return large and not patches and not self._is_added_as_patches(value)

    def _natively(
        self, value: int, op: Op, args: tuple[int, ...], operands: list[Layout]
    ) -> Layout | None:
        type, guarded = self._types[value], value in self._guarded
        if op.name == "add" and (found := self._add_product(args, type)):
            return found
        if (opcode := translate(op.name, operands[0].dtype, type.dtype, guarded)) is not None:
            for x in operands:
                if x.block in self._deferred:
                    self._materialize(x.block)
            chosen = [x.broadcast(type.shape) for x in operands]
            self._chains.extend(opcode, chosen, out := self._new(type))
            return out
        floats = type.dtype.kind == "f"
        match op:
            case ObliviousGather() | ObliviousScatterAdd() if not _fits_a_step(*operands[:2]):
                return None
            case Concatenate():
                return self._concatenate(op.axis, operands, type)
            case Gather() | ObliviousGather() if type.dtype != BOOL and operands[0].is_dense:
                table, ids = operands[0], self._dense(operands[1])
                rank, out = len(ids.axes), self._new(type)
                reads = [table.matrices(0, 1), ids.matrices(0, rank)]
                self._emit(Task(Kind[op.name.upper()], reads, [out.matrices(0, rank)]))
                return out
            case Matmul() if floats:
                if self._uses[args[1]] >= _MANY_USES and len(type.shape) == 2 and type.shape[0] > 1:
                    operands = [operands[0], self._packed(operands[1])]
                return self._multiply(value, operands, type)
            case Sum() if floats and operands[0].is_dense:
                return self._sum(op.axes, operands[0], type)
            case Squares():
                rows, out = self._dense(operands[0]), self._new(type)
                self._emit(Task(Kind.SQUARES, [rows.matrices(0, 1)], [out.matrices(0, 1)]))
                return out
            case ScatterAdd() | ObliviousScatterAdd() if floats:
                ids, rows = map(self._dense, operands[1:])
                reads, out = (
                    [x.matrices(0, len(ids.axes)) for x in (ids, rows)],
                    self._writable_copy(operands),
                )
                self._emit(Task(Kind[op.name.upper()], reads, [out.matrices(0, 1)]))
                return out
            case SliceAdd() if floats:
                out = self._writable_copy(operands)
                self._add_to(out.slice(op.starts, op.steps, operands[1].shape), operands[1])
                return out
            case PatchesAdd() if floats and math.prod(op.window(operands[1].shape)) <= _MAX_TAPS:
                return self._add_patches(op, operands)
            case Uniform() if op.name in ("uniform", "normal"):
                seed, out = self._dense(operands[0]), self._new(type)
                self._emit(Task(Kind[op.name.upper()], [seed.matrices(0, 1)], [out.matrices(0, 0)]))
                return out
        return None

    def _concatenate(self, axis: int, parts: list[Layout], type: TensorType) -> Layout:
        out, stage, rank = self._new(type), list[Task](), len(type.shape)
        starts = [0] * rank
        for part in parts:
            self._materialize(part.block)
            place = out.slice(tuple(starts), (1,) * rank, part.shape)
            assert place
            stage.append(single("copy", [part], place))
            starts[axis] += part.shape[axis]
        self.stages.append(stage)
        return out

    def _sum(self, axes: tuple[int, ...], x: Layout, type: TensorType) -> Layout | None:
        summed = [axis for axis in axes if x.axes[axis]] or [0]
        first, last = min(summed), max(summed) + 1
        if math.prod(type.shape[first:last]) > 1:  # An axis that is kept lies among them.
            return None
        out = self._new(type)
        self._emit(Task(Kind.SUM, [x.matrices(first, last)], [out.matrices(first, last)]))
        return out

    def _multiply(self, value: int, operands: list[Layout], type: TensorType) -> Layout:
        stack, out = type.shape[:-2], self._new(type)
        reads = [x.broadcast(stack + x.shape[-2:]).matrices(-2, -1) for x in operands]
        if type.size <= _SMALL_RESULT and (pieces := _in_pieces(*reads)):
            terms = self._new(TensorType((_PIECES, *out.matrices(-2, -1).shape[1:]), type.dtype))
            self._emit(Task(Kind.PRODUCT, pieces, [terms]))
            self._emit(Task(Kind.SUM, [terms.matrices(0, 1)], [out.matrices(0, 0)]))
            return out
        self._deferred[out.block] = Task(Kind.PRODUCT, reads, [out.matrices(-2, -1)])
        _, op = self._only_user(value)
        added = op is not None and op.name == "add"
        if not added and not self._is_added_as_patches(value):
            self._materialize(out.block)
        return out

    def _packed(self, b: Layout) -> Layout:
        """The same matrix in panels of columns, as native/steps/product.h needs it."""
        (rows, columns), width = b.shape, core.kernels().PANEL_BYTES // b.dtype.itemsize
        if columns % width or not (split := b.reshape((rows, columns // width, width))):
            return b
        panels = self._dense(split.with_axes(split.axes[axis] for axis in (1, 0, 2)))
        return panels.with_axes(panels.axes[axis] for axis in (1, 0, 2)).reshape(b.shape) or b

    def _is_added_as_patches(self, value: int) -> bool:
        user, op = self._only_user(value)
        while isinstance(op, Reshape):
            user, op = self._only_user(user)
        return isinstance(op, PatchesAdd)

    def _only_user(self, value: int) -> tuple[int, Op | None]:
        if self._uses[value] != 1 or value not in self._last_user:
            return value, None
        user = self._last_user[value]
        return user, self._program.instructions[user - len(self._program.inputs)].op

    def _add_product(self, args: tuple[int, ...], type: TensorType) -> Layout | None:
        """A running total of products, such as a recurrent layer's gradient, takes one buffer."""
        for base, term in (args, args[::-1]):
            total, block = self._layouts[base], self._layouts[term].block
            if (
                block in self._deferred
                and self._types[base] == self._types[term]
                and self._uses[base] == 1
                and self._is_whole(total)
                and total.block not in self._chains
            ):
                product, out = self._deferred.pop(block), self._copy(total)
                self._emit(Task(Kind.PRODUCT_ADD, product.reads, [out.matrices(-2, -1)]))
                return out
        return None

    def _add_patches(self, op: PatchesAdd, operands: list[Layout]) -> Layout:
        """The input gradient of a convolution is added up without ever holding all the patches."""
        patches, rank = operands[1], len(op.strides) + 1
        *window, channels = inner = patches.shape[rank:]
        product, weights = self._deferred.get(patches.block), None
        if product and channels >= _FEW_CHANNELS:
            left, right = product.reads
            if right.shape[::2] == (1, math.prod(inner)):
                weights = right.reshape((1, right.shape[1], *inner))
        if weights and weights.is_simple:
            del self._deferred[patches.block]
        else:
            weights, operands[1] = None, patches if patches.is_simple else self._dense(patches)
        out = self._writable_copy(operands)
        places = out.patches(Patches(tuple(window), op.strides, op.dilations))
        assert places
        for tap in itertools.product(*map(range, window)):
            place = places.pick(rank, tap)
            if weights:
                reads = [left, weights.pick(2, tap)]
                self._emit(Task(Kind.PRODUCT_ADD, reads, [place.matrices(0, rank)]))
            else:
                self._add_to(place, operands[1].pick(rank, tap))
        return out

    def _add_to(self, place: Layout | None, update: Layout) -> None:
        assert place
        self._emit(single("add", [place, update], place))

    def _new(self, type: TensorType) -> Layout:
        self.sizes.append(type.nbytes)
        return Layout.dense(len(self.sizes) - 1, type)

    def _is_whole(self, x: Layout) -> bool:
        return x.fills(self.sizes[x.block])

    def _materialize(self, block: int) -> None:
        if block in self._deferred:
            self._emit(self._deferred.pop(block))
        self._chains.end(block)

    def _emit(self, task: Task) -> Layout:
        for x in task.reads:
            self._materialize(x.block)
        self.stages.append([task])
        return task.writes[0]

    def _copy(self, x: Layout) -> Layout:
        """A new block. It costs nothing if `x` is whole and this is its last use: see `buffers`."""
        out = self._new(x.type)
        if self._native:
            self._emit(single("copy", [x], out))
        else:
            apart = x.with_axes([(pair,) for walk in x.axes for pair in walk])
            self._emit(Task(Reshape(x.shape), [apart], [out]))
        return out

    def _writable_copy(self, operands: list[Layout]) -> Layout:
        """A copy of the first operand, to be changed by the others. They may still read it."""
        for x in operands[1:]:
            self._chains.end(x.block)
        return self._copy(operands[0])

    def _dense(self, x: Layout) -> Layout:
        if not x.is_dense and x not in self._copies:
            self._copies[x] = self._copy(x)
        return self._copies.get(x, x)
