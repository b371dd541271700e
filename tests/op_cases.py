"""For every op and function: how to call it, and what NumPy and TensorFlow make of that call.

A new op needs a case here and nowhere else: see docs/adding-an-op.md.
"""

import math

import numpy as np
import plain_trees
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from op_draws import Call

import glovebox as gb
from glovebox.core.registry import FUNCTIONS
from glovebox.primitives import index, order, patches, random, reduce, select, trees

tnp = tf.experimental.numpy


CASES = {}


def case(*names):
    def register(make):
        for name in names:
            assert name not in CASES
            CASES[name] = lambda draw, name=name: make(draw, name)
        return make

    return register


def like_numpy(name, inputs, *args, tensorflow=None, **options):
    """A function with NumPy's name and arguments, which tf.experimental.numpy has too."""
    functions = FUNCTIONS[name], getattr(np, name), getattr(tnp, name, None)
    bound = [f and (lambda *xs, f=f: f(*xs, *args, **options)) for f in functions]
    return Call(inputs, bound[0], bound[1], tensorflow or bound[2])


def like_tensorflow(name, inputs, *args, **options):
    ours, theirs = (
        lambda *xs, m=m: getattr(m, name)(*xs, *args, **options) for m in (gb.nn, tf.nn)
    )
    return Call(inputs, ours, None, theirs)


@case(
    "abs",
    "ceil",
    "cos",
    "exp",
    "expm1",
    "floor",
    "negative",
    "rint",
    "sign",
    "sin",
    "square",
    "tanh",
)
def _(draw, name):
    theirs = tf.math.rint if name == "rint" else None
    return like_numpy(name, [draw.floats(draw.shape())], tensorflow=theirs)


@case("log", "log1p", "sqrt")
def _(draw, name):
    return like_numpy(name, [draw.floats(draw.shape(), 0.2, 4)])


@case("erf", "erfc")
def _(draw, name):
    exact = np.vectorize(getattr(math, name), otypes=[draw.dtype])
    return Call([draw.floats(draw.shape())], FUNCTIONS[name], exact, getattr(tf.math, name))


@case("isfinite", "isinf", "isnan")
def _(draw, name):
    values = np.array([1, np.nan, np.inf, -np.inf], draw.dtype)
    return like_numpy(name, [np.asarray(draw.random.choice(values, draw.shape()))])


@case(
    "add",
    "divide",
    "floor_divide",
    "maximum",
    "minimum",
    "multiply",
    "power",
    "remainder",
    "subtract",
)
def _(draw, name):
    a, b = draw.shapes(2)
    return like_numpy(name, [draw.floats(a, 0.5, 3), draw.floats(b, 0.5, 2) * draw.among(1, -1)])


@case("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
@case("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor")
def _(draw, name):
    return like_numpy(name, [draw.ints(shape, -2, 3) for shape in draw.shapes(2)])


@case("invert", "logical_not")
def _(draw, name):
    return like_numpy(name, [draw.among(draw.flags, lambda s: draw.ints(s, -2, 3))(draw.shape())])


@case("clip")
def _(draw, name):
    x, low, high = draw.shapes(3)
    inputs = [draw.floats(x), draw.floats(low, -2, 0), draw.floats(high, 0, 2)]
    return like_numpy(name, inputs, tensorflow=lambda x, a, b: tf.minimum(tf.maximum(x, a), b))


@case("where")
def _(draw, name):
    condition, a, b = draw.shapes(3)
    inputs = [draw.flags(condition), draw.floats(a), draw.floats(b)]
    return like_numpy(name, inputs, tensorflow=tf.where)


@case("mask")
def _(draw, name):
    x, keep = draw.shapes(2)
    masks = [lambda x, keep, m=m: m.where(keep, x, np.zeros((), draw.dtype)) for m in (np, tf)]
    return Call([draw.floats(x), draw.flags(keep)], select.mask, *masks)


@case("astype", "cast")
def _(draw, name):
    dtype = draw.among("int32", "int64", "bool", "float64")
    # Through float32 and back, finite differences would see only rounding.
    x = draw.floats(draw.shape()) if draw.among(True, False) else draw.ints(draw.shape(), -3, 3)
    return Call(
        [x], lambda x: gb.astype(x, dtype), lambda x: x.astype(dtype), lambda x: tf.cast(x, dtype)
    )


@case("bitcast")
def _(draw, name):
    x = draw.floats(draw.shape())
    dtype = f"int{8 * x.itemsize}"
    return Call([x], select.Bitcast(dtype), lambda x: x.view(dtype), None)


@case("stop_gradient")
def _(draw, name):
    # What it stops here has no slope anyway, so finite differences apply. See test_rules.py too.
    ours, theirs = (lambda x, m=m: x * m.stop_gradient(m.sign(x)) for m in (gb, tf))
    return Call([draw.floats(draw.shape())], ours, np.abs, theirs)


@case("all", "any", "max", "mean", "min", "prod", "std", "sum", "var")
def _(draw, name):
    shape = draw.shape(min_side={"std": 2, "var": 1, "mean": 1, "max": 1, "min": 1}.get(name, 0))
    axis = draw.axes(len(shape))
    if name == "std" and (not shape or axis == ()):  # The deviation of one value has no slope.
        shape, axis = (*shape, 3), None
    x = draw.flags(shape) if name in ("all", "any") else draw.floats(shape)
    options = {"axis": axis, "keepdims": draw.among(False, True)}
    theirs = getattr(tf.math, f"reduce_{'variance' if name == 'var' else name}")
    return like_numpy(name, [x], **options, tensorflow=lambda x: theirs(x, **options))


@case("argmax", "argmin", "argsort", "cumsum", "sort")
def _(draw, name):
    shape = draw.shape(1, min_side=int("argm" in name))
    axis = draw.among(None, draw.axis(len(shape)))
    options = {"keepdims": draw.among(False, True)} if "argm" in name else {}

    def sort(x):
        x, along = (tf.reshape(x, [-1]), 0) if axis is None else (x, axis)
        return take_along_axis(x, np.argsort(x, along), along)

    theirs = sort if name == "sort" else None
    return like_numpy(name, [draw.floats(shape)], axis=axis, **options, tensorflow=theirs)


def rearranging(inputs, ours, numpy):
    """For what only moves values: TensorFlow gathers them from where NumPy would take them."""

    def theirs(x, *rest):
        places = numpy(np.arange(math.prod(x.shape)).reshape(x.shape), *map(np.asarray, rest))
        flat = tf.reshape(x, [-1])
        return tf.nest.map_structure(lambda ids: tf.gather(flat, ids), places)

    return Call(inputs, ours, numpy, theirs)


def take_along_axis(x, ids, axis):
    return rearranging([], None, lambda x: np.take_along_axis(x, ids, axis)).tensorflow(x)


def moving(name, inputs, *args, **options):
    return rearranging(*like_numpy(name, inputs, *args, **options)[:3])


@case("reshape")
def _(draw, name):
    shape = draw.shape()
    new = [*draw(st.permutations(shape)), 1]
    if all(shape):
        new[: draw.between(0, len(new))] = [-1]
    return moving(name, [draw.floats(shape)], new)


@case("transpose")
def _(draw, name):
    shape = draw.shape()
    order = [
        axis - len(shape) * draw.among(0, 1) for axis in draw(st.permutations(range(len(shape))))
    ]
    return moving(name, [draw.floats(shape)], draw.among(None, order))


@case("moveaxis")
def _(draw, name):
    shape = draw.shape(1)
    return moving(name, [draw.floats(shape)], draw.axis(len(shape)), draw.axis(len(shape)))


@case("broadcast_to", "broadcast")
def _(draw, name):
    shapes = draw.shapes(2)
    return moving("broadcast_to", [draw.floats(shapes[0])], (2, *np.broadcast_shapes(*shapes)))


@case("expand_dims")
def _(draw, name):
    shape = draw.shape()
    return moving(name, [draw.floats(shape)], draw.among(draw.axis(len(shape) + 1), (0, -1)))


@case("squeeze")
def _(draw, name):
    return moving(name, [draw.floats((1, *draw.shape(), 1))], draw.among(None, 0, -1, (0, -1)))


@case("flip")
def _(draw, name):
    shape = draw.shape(1)
    return moving(name, [draw.floats(shape)], draw.axes(len(shape)))


@case("swapaxes")
def _(draw, name):
    shape = draw.shape(1)
    return moving(name, [draw.floats(shape)], draw.axis(len(shape)), draw.axis(len(shape)))


@case("sliding_window_view", "lib.stride_tricks.sliding_window_view")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    axis = draw.axis(len(shape))
    size = draw.between(1, min(shape[axis], 4))
    return Call(
        [draw.floats(shape)],
        lambda x: FUNCTIONS[name](x, size, axis),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, size, axis),
        lambda x: tnp.moveaxis(tf.signal.frame(x, size, 1, axis=axis), axis % len(shape) + 1, -1),
    )


@case("tile")
def _(draw, name):
    return moving(name, [draw.floats(draw.shape())], draw.shape(1))


@case("split")
def _(draw, name):
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    cuts = draw.among(shape[axis] or 1, 1, draw(st.lists(st.integers(-5, 5), max_size=3)))
    return moving(name, [draw.floats(shape)], cuts, axis)


@case("pad")
def _(draw, name):
    mode = draw.among("constant", "edge", "reflect", "symmetric", "wrap")
    shape = draw.shape(1, min_side=int(mode != "constant"))
    widths = draw.among(draw.ints((len(shape), 2), 0, 4).tolist(), 1, (0, 2))
    if mode != "constant":
        return moving(name, [draw.floats(shape)], widths, mode)
    pairs = np.broadcast_to(widths, (len(shape), 2))
    inside = np.pad(np.ones(shape, bool), pairs)
    ours, numpy = (lambda x, fill, m=m: m.pad(x, widths, constant_values=fill) for m in (gb, np))
    theirs = lambda x, fill: tf.where(inside, tf.pad(x, pairs), fill)  # noqa: E731
    return Call([draw.floats(shape), draw.floats(())], ours, numpy, theirs)


@case("concatenate", "stack")
def _(draw, name):
    shape = list(draw.shape(int(name == "concatenate")))
    axis, parts = draw.axis(len(shape) + (name == "stack")), []
    for _ in range(draw.between(1, 3)):
        if name == "concatenate":
            shape[axis] = draw.between(0, 3)
        parts.append(draw.floats(shape))
    theirs = tf.concat if name == "concatenate" else tf.stack
    functions = (lambda *xs, f=f: f(xs, axis) for f in (FUNCTIONS[name], getattr(np, name), theirs))
    return Call(parts, *functions)


@case("getitem", "slice")
def _(draw, name):
    shape = draw.shape(1)
    where = draw(hnp.basic_indices(shape, allow_newaxis=True))
    return rearranging([draw.floats(shape)], lambda x: x[where], lambda x: np.asarray(x[where]))


@case("take")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    axis = draw.among(None, draw.axis(len(shape)))
    size = math.prod(shape) if axis is None else shape[axis]
    return moving(name, [draw.floats(shape), draw.ints(draw.shape(0, 2), -size, size)], axis)


@case("take_along_axis")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    axis, sizes = draw.axis(len(shape)), [draw.among(size, 1) for size in shape]
    sizes[axis] = draw.between(0, 3)
    return moving(name, [draw.floats(shape), draw.ints(sizes, -shape[axis], shape[axis])], axis)


@case("gather", "embedding_lookup")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    inputs = [draw.floats(shape), draw.ints(draw.shape(0, 2), 0, shape[0])]
    return like_tensorflow("embedding_lookup", inputs)


@case("scatter_add")
def _(draw, name):
    shape, count = draw.shape(1, min_side=1), draw.between(0, 5)
    inputs = [draw.floats(shape), draw.ints(count, 0, shape[0]), draw.floats((count, *shape[1:]))]
    theirs = lambda x, ids, new: x + tf.math.unsorted_segment_sum(new, ids, len(x))  # noqa: E731
    return Call(inputs, index.scatter_add, None, theirs)


@case("lexsort")
def _(draw, name):
    *stack, words, rows = shape = draw.shape(2, min_side=1)
    keys, x = draw.between(1, words), draw.ints(shape, -1, 2).astype(np.int32)
    x[..., keys - 1, :] = draw.random.permutation(rows)

    def expected(x):
        places = np.lexsort(np.moveaxis(x, -2, 0)[:keys][::-1])
        return np.take_along_axis(x, places[..., None, :], -1)

    return Call([x], order.Lexsort(len(stack) + 1, keys, 1), expected, None)


@case("segment_scan")
def _(draw, name):
    shape = draw.shape(1)
    axis, combine = draw.between(0, len(shape) - 1), draw.among("first", "sum", "max")

    def expected(x, starts):
        found = x.copy()
        rows, flags = found.swapaxes(0, axis), starts.swapaxes(0, axis)
        for i in range(1, len(rows)):
            a, b = rows[i - 1], rows[i]
            so_far = {"first": a, "sum": a + b, "max": np.maximum(a, b)}[combine]
            rows[i] = np.where(flags[i], b, so_far)
        return found

    inputs = [draw.ints(shape, -9, 9), draw.flags(shape)]
    return Call(inputs, reduce.SegmentScan(axis, combine), expected, None)


@case("tree_histogram")
def _(draw, name):
    rows, words = draw.shape(1), draw.between(1, 2)
    bins = tuple(draw(st.lists(st.integers(1, 5), min_size=1, max_size=4 * words)))
    op = trees.TreeHistogram(draw.between(1, 3), bins)
    binned = plain_trees.packed(draw.ints((*rows, 4 * words), 0, 6))
    nodes, terms = draw.ints(rows, -1, 4).astype(np.int32), draw.ints((*rows, 2), -9, 9)

    def ours(binned, nodes, terms):
        return op(binned, nodes, terms.astype(np.float32))

    def expected(*inputs):
        return plain_trees.histogram(*inputs, op.nodes, bins)

    return Call([binned, nodes, terms], ours, expected, None)


@case("tree_leaves")
def _(draw, name):
    *stack, rows = draw.shape(1)
    sizes = draw.between(1, 2), draw.between(0, 3), draw.between(0, 3), draw.between(1, 8)
    inputs = plain_trees.random_forest(draw.random, rows, *sizes, stack=stack)
    return Call(inputs, trees.tree_leaves, plain_trees.leaves, None)


@case("slice_add")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    part = [draw.between(0, size - 1) for size in shape]
    margins = [(size - length, 0) for size, length in zip(shape, part, strict=True)]
    ours = index.SliceAdd(tuple(size - 1 for size in shape), (-1,) * len(shape))
    theirs = lambda x, new: x + tf.pad(tf.reverse(new, range(len(shape))), margins)  # noqa: E731
    return Call([draw.floats(shape), draw.floats(part)], ours, None, theirs)


@case("one_hot")
def _(draw, name):
    shape = draw.shape()
    options = {"depth": draw.between(0, 4), "axis": draw.between(-1, len(shape))}
    ours, theirs = (lambda ids, m=m: m.one_hot(ids, **options) for m in (gb, tf))
    return Call([draw.ints(shape, -1, 5)], ours, None, theirs)


@case("matmul")
def _(draw, name):
    options = {"signature": np.matmul.signature, "min_side": draw.among(1, 1, 0), "max_dims": 2}
    a, b = draw(hnp.mutually_broadcastable_shapes(max_side=3, **options)).input_shapes
    left, right = ("...ij", "...i")[len(a) == 1], ("...jk", "j")[len(b) == 1]
    equation = (
        f"{'j' if len(a) == 1 else left},{right}->...{'i' * (len(a) > 1)}{'k' * (len(b) > 1)}"
    )
    return like_numpy(
        name, [draw.floats(a), draw.floats(b)], tensorflow=lambda *x: tf.einsum(equation, *x)
    )


@case("dot")
def _(draw, name):
    a, b = draw.shape(), list(draw.shape())
    axis = max(len(b) - 2, 0)
    if a and b:
        b[axis] = a[-1]
    theirs = (lambda x, y: tf.tensordot(x, y, [[len(a) - 1], [axis]])) if a and b else tf.multiply
    return like_numpy(name, [draw.floats(a), draw.floats(b)], tensorflow=theirs)


@case("einsum")
def _(draw, name):
    sizes = dict(zip("abcd", draw.shape(4, 4, min_side=draw.among(1, 1, 0)), strict=True))
    terms = draw(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3))
    kept = draw(st.permutations(sorted(set("".join(terms)))))[: draw.between(0, 3)]
    dots, batch = draw.among(("", ()), ("...", (2,)))
    equation = dots + ",".join(terms) + draw.among("", f"->{dots}{''.join(kept)}")
    shapes = [[sizes[label] for label in term] for term in terms]
    inputs = [draw.floats((*batch, *shapes[0])), *map(draw.floats, shapes[1:])]
    return Call(inputs, *(lambda *xs, m=m: m.einsum(equation, *xs) for m in (gb, np, tf)))


@case("elu", "relu", "selu", "sigmoid", "softplus")
def _(draw, name):
    return like_tensorflow(name, [draw.floats(draw.shape())])


@case("leaky_relu")
def _(draw, name):
    return like_tensorflow(name, [draw.floats(draw.shape())], alpha=draw.among(0.25, 2.0))


@case("gelu")
def _(draw, name):
    def theirs(x):
        # tf.nn.gelu rounds its constants to float32, whatever the dtype.
        if approximate:
            return x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        return x * (1 + tf.math.erf(x / math.sqrt(2))) / 2

    approximate = draw.among(False, True)
    call = like_tensorflow(name, [draw.floats(draw.shape())], approximate=approximate)
    return call._replace(tensorflow=theirs) if draw.dtype == "float64" else call


@case("softmax", "log_softmax")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    return like_tensorflow(name, [draw.floats(shape)], axis=draw.among(None, draw.axis(len(shape))))


@case("moments")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    axes = draw(hnp.valid_tuple_axes(len(shape), min_size=1))
    return like_tensorflow(name, [draw.floats(shape)], axes, keepdims=draw.among(False, True))


@case("batch_normalization")
def _(draw, name):
    inputs = [draw.floats(shape, 0.5, 2) for shape in draw.shapes(5)]
    given = draw.among(5, 3)
    return like_tensorflow(name, inputs[:given], *[None] * (5 - given), 0.125)


@case("sigmoid_cross_entropy_with_logits", "softmax_cross_entropy_with_logits")
def _(draw, name):
    shape = draw.shape(1, min_side=1)
    labels = draw.floats(shape, 0.1, 1)
    call = like_tensorflow(name, [labels, draw.floats(shape)])
    if "sigmoid" in name:
        return call
    # TensorFlow's rule is the derivative only while the labels sum to 1, so they are kept so.
    ours = lambda y, x: call.ours(y / gb.sum(y, -1, keepdims=True), x)  # noqa: E731
    theirs = lambda y, x: call.tensorflow(y / tf.reduce_sum(y, -1, keepdims=True), x)  # noqa: E731
    return call._replace(ours=ours, tensorflow=theirs)


@case("sparse_softmax_cross_entropy_with_logits")
def _(draw, name):
    shape = draw.shape(2, min_side=1)
    return like_tensorflow(name, [draw.ints(shape[:-1], 0, shape[-1]), draw.floats(shape)])


@case("huber")
def _(draw, name):
    def theirs(truth, predicted, delta):
        size = tf.abs(predicted - truth)
        inner = tf.minimum(size, delta)
        return inner**2 / 2 + delta * (size - inner)

    shape = draw.shape()
    inputs = [draw.floats(shape), draw.floats(shape), draw.floats((), 1, 2)]
    return Call(inputs, gb.nn.huber, None, theirs)


@case("log_loss")
def _(draw, name):
    shape, reduction = draw.shape(min_side=1), draw.among("mean", "sum", "none")
    weights = shape[draw.between(0, len(shape)) :]

    def theirs(labels, p, weights):
        # TensorFlow's own works in float32 alone; test_rules.py compares with it.
        losses = -weights * (
            labels * tf.math.log(p + 1e-7) + (1 - labels) * tf.math.log(1 - p + 1e-7)
        )
        return {"mean": tf.reduce_mean, "sum": tf.reduce_sum, "none": tf.identity}[reduction](
            losses
        )

    inputs = [draw.floats(shape, 0, 1), draw.floats(shape, 0.1, 0.9), draw.floats(weights, 0, 2)]
    return Call(inputs, lambda *xs: gb.nn.log_loss(*xs, reduction=reduction), None, theirs)


@case("normal_log_prob")
def _(draw, name):
    def theirs(x, mean, stddev):
        density = tf.exp(-(((x - mean) / stddev) ** 2) / 2) / (stddev * math.sqrt(2 * math.pi))
        return tf.math.log(density)

    inputs = [draw.floats(shape, 0.5, 2) for shape in draw.shapes(3)]
    return Call(inputs, gb.nn.normal_log_prob, None, theirs)


@case("uniform", "normal")
def _(draw, name):
    shape, seed = draw.among(draw.shape(), (3, 12_000)), draw.ints(2, -(2**31), 2**31)
    ours = getattr(random, name.title())(shape, draw.dtype)
    theirs = getattr(tf.random, f"stateless_{name}")
    return Call([seed], ours, lambda seed: theirs(shape, seed, dtype=draw.dtype).numpy(), None)


@case("dropout")
def _(draw, name):
    shape = draw.shape()
    noise = draw.among(None, [draw.among(1, size) for size in shape])
    ours = lambda x, seed: gb.nn.dropout(x, 0.25, noise, seed)  # noqa: E731
    theirs = lambda x, seed: tf.nn.experimental.stateless_dropout(x, 0.25, seed, None, noise)  # noqa: E731
    return Call([draw.floats(shape), draw.ints(2, 0, 99)], ours, None, theirs)


@case("random_normal")
def _(draw, name):
    shapes = draw.shapes(2)
    shape = np.broadcast_shapes(*shapes)
    inputs = [draw.floats(shapes[0]), draw.floats(shapes[1], 0.1, 2), draw.ints(2, 0, 99)]
    ours = lambda mean, stddev, seed: gb.nn.random_normal(None, mean, stddev, seed=seed)  # noqa: E731
    theirs = lambda m, s, seed: tf.random.stateless_normal(shape, seed, m, s, draw.dtype)  # noqa: E731
    return Call(inputs, ours, None, theirs)


@case("conv1d", "conv2d", "depthwise_conv2d", "conv2d_transpose")
def _(draw, name):
    rank, channels, outputs = 1 + ("2d" in name), draw.between(1, 3), draw.between(1, 3)
    space = [draw.between(5, 7) for _ in range(rank)]
    window = [draw.between(1, 3) for _ in range(rank)]
    # TensorFlow takes a stride or a dilation, never both, and no dilation when transposed.
    stride, gap = draw.among((1, 1), (2, 1), (3, 1), (1, 1 if "transpose" in name else 2))
    strides, padding = [1, *[stride] * rank, 1], draw.among("SAME", "VALID")
    if name == "conv2d" and gap == 1:
        padding = draw.among(padding, [[0, 0], [2, 0], [1, 1], [0, 0]])
    x = draw.floats((draw.between(1, 2), *space, channels))
    filters = draw.floats((*window, channels, outputs))
    if name == "conv2d_transpose":
        small = draw.floats(tf.nn.conv2d(x, filters, strides, padding).shape)
        return like_tensorflow(name, [small, filters], x.shape, strides, padding)
    call = like_tensorflow(name, [x, filters], strides, padding, dilations=[gap] * rank)
    if name == "depthwise_conv2d":
        return call
    # Only this form of TensorFlow's differentiates a dilation on the CPU.
    dilated = lambda *xs: tf.nn.convolution(*xs, padding=padding, dilations=gap)  # noqa: E731
    return call._replace(tensorflow=dilated) if gap > 1 else call


@case("patches", "patches_add")
def _(draw, name):
    taps, stride, gap = (draw.between(1, 3) for _ in range(3))
    x = draw.floats((draw.between(1, 2), draw.between(7, 9), draw.between(1, 2)))
    reach = (taps - 1) * gap
    ids = np.arange(0, x.shape[1] - reach, stride)[:, None] + gap * np.arange(taps)
    if name == "patches":
        ours = patches.Patches((taps,), (stride,), (gap,))
        return Call([x], ours, lambda x: x[:, ids], lambda x: tf.gather(x, ids, axis=1))
    places = np.eye(x.shape[1], dtype=x.dtype)[ids]
    theirs = lambda x, new: x + tf.einsum("bptc,pts->bsc", new, places)  # noqa: E731
    inputs = [x, draw.floats(x[:, ids].shape)]
    return Call(inputs, patches.PatchesAdd((stride,), (gap,)), None, theirs)


@case("avg_pool", "max_pool")
def _(draw, name):
    space = [draw.between(3, 5) for _ in range(draw.between(1, 2))]
    window, strides = ([draw.between(1, 3) for _ in space] for _ in range(2))
    x = draw.floats((draw.between(1, 2), *space, draw.between(1, 2)))
    return like_tensorflow(name, [x], window, strides, draw.among("SAME", "VALID"))


def matrices(draw, batch):
    """Well conditioned, with determinants of either sign and rows that need pivoting."""
    n = draw.among(3, 2, 1, 4)
    a = draw.floats((*batch, n, n), -0.4, 0.4) + 2 * np.eye(n, dtype=draw.dtype)
    return a[..., draw.random.permutation(n), :]


@case("det", "inv", "slogdet", "logdet_inverse")
@case("linalg.det", "linalg.inv", "linalg.slogdet", "linalg.logdet_inverse")
def _(draw, name):
    name = name.removeprefix("linalg.")

    def reference(m, a):
        sign, log = m.slogdet(a)[0], (np if m is np.linalg else tf.math).log(abs(m.det(a)))
        both = {"slogdet": (tf.stop_gradient(sign), log), "logdet_inverse": (log, m.inv(a))}
        return both.get(name) or getattr(m, name)(a)

    functions = (lambda a, m=m: reference(m, a) for m in (np.linalg, tf.linalg))
    return Call([matrices(draw, draw.shape(0, 2))], getattr(gb.linalg, name), *functions)


@case("adjugate")
def _(draw, name):
    from glovebox.primitives.factorizations import adjugate

    functions = (
        lambda a, m=m: m.det(a)[..., None, None] * m.inv(a) for m in (np.linalg, tf.linalg)
    )
    return Call([matrices(draw, draw.shape(0, 2))], adjugate, *functions)


@case("cholesky", "linalg.cholesky")
def _(draw, name):
    # Through a product, so that finite differences keep the matrix symmetric.
    ours, numpy = (lambda a, m=m: m.linalg.cholesky(a @ a.mT) for m in (gb, np))
    theirs = lambda a: tf.linalg.cholesky(tf.matmul(a, a, transpose_b=True))  # noqa: E731
    return Call([matrices(draw, draw.shape(0, 2))], ours, numpy, theirs)


@case("solve", "solve_lower", "solve_upper", "linalg.solve", "linalg.solve_triangular")
def _(draw, name):
    batches = draw.among(((), ()), ((2,), (2,)), ((2, 1), (3,)), ((), (2,)), ((0,), ()))
    a = matrices(draw, batches[0])
    n, batch = a.shape[-1], np.broadcast_shapes(*batches)
    b = draw.floats((*batches[1], n, draw.between(1, 3)))
    ours, kept = gb.linalg.solve, np.ones((n, n), draw.dtype)
    if not name.endswith("solve"):
        lower = draw.among(False, True) if "." in name else "lower" in name
        a, kept = a / 4 + 2 * np.eye(n, dtype=draw.dtype), (np.tril if lower else np.triu)(kept)
        ours = lambda a, b: gb.linalg.solve_triangular(a, b, lower=lower)  # noqa: E731

    def theirs(a, b):
        return tf.linalg.solve(
            *[tf.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a * kept, b)]
        )

    return Call([a, b], ours, lambda a, b: np.linalg.solve(a * kept, b), theirs)
