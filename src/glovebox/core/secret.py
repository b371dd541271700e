"""Secret: a lazy, immutable tensor whose shape and dtype are public."""

import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from glovebox.core.column_methods import by_each_name, find_column_method
from glovebox.core.expr import Expr
from glovebox.core.graph import Alias, Constant, Node, Placeholder
from glovebox.core.registry import find_function, front_end_of, opaque
from glovebox.core.types import MAX_RANK, Array, DType, Shape, TensorType
from glovebox.core.widening import widen
from glovebox.errors import ShapeError, UnsupportedError

# What to use for the methods of pandas's Series that a Secret lacks.
_REMEDIES = by_each_name(
    {
        "agg mode": "Call describe or value_counts on it, or agg on the table",
        "apply map replace": "Compute with ==, isin, where, mask and the gb functions",
        "assign columns groupby merge": 'For a Table of columns, write table.loc[:, ["a", "b"]]',
        "idxmax idxmin nlargest nsmallest": "Use the table's sort_values and head",
        "cat str": "Text is sealed as categories or ids. Compare them with == or isin",
        "drop_duplicates duplicated head sort_values": "Call it on the table",
        "double float long to unsqueeze view": "For PyTorch, make it a tensor with gb.torch.tensor",
        "diff iloc loc shift": "Slice the column, or filter its table",
        "item to_list to_numpy tolist values": "Ask for its value with box.decrypt",
        "unique": "Use value_counts, or the table's drop_duplicates",
    }
)


class NotPlainError(UnsupportedError, TypeError):
    """A Secret was used where only a plain value can work."""


def refuse_adapt() -> None:
    """Raise if the special method that calls this was reached from a Keras layer's `adapt`.

    Likewise from `timeseries_dataset_from_array`.

    Keras offers no hook there, and takes any iterable for batches, so only the stack can tell. The
    search stops at the user's own code, which may well iterate and decrypt on behalf of `adapt`.
    """
    frame = sys._getframe(1).f_back
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "keras" and frame.f_code.co_name == "adapt":
            raise NotPlainError(
                "a Keras layer's adapt reads plain values on the host, so it cannot take a Secret "
                "or a Table. Wrap the model, as in net = gb.keras.SecretModel(model, box), and "
                "call net.adapt(layer, x), which keeps the statistics in the enclave. Or use "
                "table.features([...]), which standardises numbers and one-hot encodes categories"
            )
        if package == "keras" and frame.f_code.co_name == "timeseries_dataset_from_array":
            raise NotPlainError(
                "timeseries_dataset_from_array reads plain values on the host. For a Secret's "
                "[windows, steps, features], give fit gb.sliding_window_view(x, steps, axis=0).mT, "
                "and as many rows of the targets"
            )
        frame = frame.f_back if package in ("keras", "tensorflow") else None


def _method(name: str) -> Callable[..., "Secret"]:
    def method(*args: Any, **kwargs: Any) -> "Secret":
        result: Secret = find_function(name)(*args, **kwargs)
        return result

    method.__doc__ = f"The same as `{name}(self, ...)`."
    return method


def _column_method(name: str, doc: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return find_column_method(name)(*args, **kwargs)

    method.__doc__ = doc
    return method


def _or_private(name: str, plain: Callable[..., "Secret"]) -> Callable[..., "Secret | Any"]:
    """With `privacy=`, a statistic of a column is that of its table."""

    def method(*args: Any, privacy: Any = None, **kwargs: Any) -> Any:
        if privacy is None:
            return plain(*args, **kwargs)
        return find_column_method("as_table_method")(name, *args, privacy=privacy, **kwargs)

    method.__doc__ = plain.__doc__
    return method


def _reflected(name: str) -> Callable[["Secret", Any], "Secret"]:
    forward = _method(name)
    return lambda self, other: forward(other, self)


@opaque
class Secret(Expr):
    """A tensor in the enclave, or an expression for one. Operators only record.

    Make one with `Enclave.encrypt` or from a table, and get its value with `Enclave.decrypt`.
    """

    __slots__ = ("__weakref__", "_keeps", "_mask")
    __array_priority__ = 1000

    def __init__(self, node: Node, keeps: object = None) -> None:
        self._node: Node = node
        # Owns, through nested lists, the enclave values that this expression starts from.
        self._keeps = keeps
        # A Keras mask. As on a tensor, layers pass it on and other ops drop it.
        self._mask: Secret | None = None

    @classmethod
    def _record(cls, op: object, inputs: tuple["Secret", ...], type: TensorType) -> Self:
        node = Node(op, tuple([secret._node for secret in inputs]), type)
        result = cls(node, [secret._keeps for secret in inputs if secret._keeps] or None)
        return result if node.row_mask is None else node.row_mask.follow(result, inputs)

    @property
    def size(self) -> int:
        self._require_known(self.shape)
        return self._node.type.size

    @property
    def T(self) -> "Secret":
        return self.transpose()

    @property
    def mT(self) -> "Secret":
        return _method("moveaxis")(self, -1, -2)

    @property
    def _id(self) -> NoReturn:  # What TensorFlow's tape asks of a tensor first.
        raise NotPlainError("the tape differentiates box.decrypt(secret); for Secrets, use gb.grad")

    def ravel(self) -> "Secret":
        return self.reshape(-1)

    flatten = ravel

    def reshape(self, *shape: Any) -> "Secret":
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Secret":
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    astype, prod = map(_method, ("astype", "prod"))
    sum, mean, max, min, var, std = (
        _or_private(name, _method(name)) for name in ("sum", "mean", "max", "min", "var", "std")
    )
    argmax, argmin, cumsum = map(_method, ("argmax", "argmin", "cumsum"))

    clip, dot, squeeze, swapaxes = map(_method, ("clip", "dot", "squeeze", "swapaxes"))

    # For a table's column, as in pandas.
    isna = isnull = _column_method("isna", "Whether each value is missing.")
    notna = notnull = _column_method("notna", "Whether each value is not missing.")
    dropna = _column_method("dropna", "The column, with its gaps dropped as by a filter.")
    fillna = _column_method("fillna", "The column, with a value or a Secret in its gaps.")
    count = _or_private("count", _column_method("count", "How many kept rows are not missing."))
    isin = _column_method("isin", "Whether each value is in a list, or in another column.")
    between = _column_method("between", "Whether left <= value <= right. Takes `inclusive`.")
    where = _column_method("where", "The column where a condition holds, else a value or a gap.")
    mask = _column_method("mask", "The column, with a value or a gap where a condition holds.")
    round = _column_method("round", "The column, rounded to so many decimals. Halves go to even.")
    median = _column_method("median", "The median of the values that are not missing.")
    quantile = _column_method("quantile", "An exact quantile, or a vector of them for a list.")
    nunique = _column_method("nunique", "How many different values it has.")
    corr = _column_method("corr", "Its correlation with another column, where both are finite.")
    describe = _column_method("describe", "A Table of its count, mean, quartiles and so on.")
    value_counts = _column_method("value_counts", "A Table of how many rows have each value.")
    dt = property(_column_method("dt", "The fields of times, such as `dt.year` and `dt.hour`."))

    if not TYPE_CHECKING:  # Or a type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            remedy = f". {_REMEDIES[name]}" if name in _REMEDIES else ""
            raise AttributeError(f"'Secret' object has no attribute {name!r}{remedy}")

    __getitem__ = _method("getitem")
    __neg__, __abs__, __invert__ = map(_method, ("negative", "abs", "invert"))
    abs = __abs__
    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _method("power"), _reflected("power")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else find_function("equal")(self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else find_function("not_equal")(self, other)

    def __pos__(self) -> "Secret":
        return self

    def __len__(self) -> int:
        if not self.shape:
            raise NotPlainError("a Secret with no axes has no length")
        self._require_known(self.shape[:1])
        return self.shape[0]

    def __iter__(self) -> Iterator["Secret"]:
        refuse_adapt()
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        refuse_adapt()  # FeatureSpace.adapt only names a Secret, in an error with the wrong remedy.
        return f"Secret(shape={self.shape}, dtype={self.dtype.name})"

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise NotPlainError("a Secret is immutable; build a new one with gb.where")

    def __bool__(self) -> NoReturn:
        raise NotPlainError(
            "Python cannot branch on a Secret. Choose with gb.where, or ask for the value "
            "with box.decrypt"
        )

    def __float__(self) -> NoReturn:
        raise NotPlainError("a Secret is not a plain number; ask for its value with box.decrypt")

    __int__ = __float__

    def __format__(self, spec: str) -> str:
        refuse_adapt()
        if spec:
            raise NotPlainError(
                f"a Secret has no value to format as {spec!r}. Ask for it with box.decrypt, or "
                "seal it for the owner with box.export"
            )
        return str(self)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        refuse_adapt()
        raise NotPlainError(
            "a Secret cannot become a plain array. To train on it, use gb.keras.SecretModel(model, "
            "box). To run TensorFlow code or a Keras layer on it, "
            "use gb.tensorflow.function(fn)(secret); to combine it with a Keras variable, put it "
            "on the left or use gb.multiply and the like; to join Secrets as np.array([...]) "
            "would, use gb.stack; to bin it, use gb.cut; to ask for its value, use box.decrypt"
        )

    def __reduce__(self) -> NoReturn:
        raise NotPlainError("a Secret lives in its enclave; save it with box.export")

    def __copy__(self) -> "Secret":
        return self

    def __deepcopy__(self, memo: object) -> "Secret":
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            raise NotPlainError(
                f"np.{ufunc.__name__} takes Secrets only in a plain call, without `out` or other "
                "options. In place of `array += secret`, write `array = array + secret`"
            )
        return self.__array_function__(ufunc, (), args, kwargs)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size") and len(args) == 1 and not kwargs:
            return getattr(self, name)
        name = {"absolute": "abs", "amax": "max", "amin": "min"}.get(name, name)
        if getattr(np, function.__name__, None) is not function:
            name = f"{function.__module__}.{name}".removeprefix("numpy.")
        try:
            ours = find_function(name)
        except KeyError:
            message = f"NumPy's {name} cannot run on Secrets; compose it from gb.*"
            raise NotPlainError(message) from None
        return ours(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, *call: object, **options: object) -> NoReturn:
        raise NotPlainError(
            "PyTorch takes tensors, not Secrets. Take batches of it with gb.torch.DataLoader, or "
            "make it one tensor with gb.torch.tensor"
        )

    def _require_known(self, sizes: Shape) -> None:
        if None in sizes:
            raise ShapeError(
                f"shape {self.shape} is not fully known while TensorFlow traces. Write the "
                "computation without the missing size: use gb.mean, or -1 in gb.reshape"
            )


# The graph behind a Secret is for Glovebox's own modules. These functions keep it off the class,
# where users would take it for a public name.


def node_of(secret: Secret) -> Node:
    return secret._node


def type_of(secret: Secret) -> TensorType:
    return secret._node.type


def keeps_of(secret: Secret) -> object:
    """What keeps its enclave values alive. Another Secret of the same graph can hold it too."""
    return secret._keeps


def keras_mask(secret: Secret) -> Secret | None:
    return secret._mask


def set_keras_mask(secret: Secret, mask: Secret | None) -> None:
    secret._mask = mask


def _check_rank(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ShapeError(
            f"a tensor has at most {MAX_RANK} axes, not {len(shape)}; merge or drop axes with "
            "reshape first"
        )


def record(op: object, inputs: tuple[Secret, ...], type: TensorType) -> Secret:
    _check_rank(type.shape)
    return Secret._record(op, inputs, type)


def placeholder(type: TensorType, categories: tuple[int, int] = (0, 0)) -> Secret:
    return record(Placeholder(categories), (), type)


def with_gradient(
    value: Secret, gradient: Callable[..., Any] | None, sources: tuple[Secret, ...] = ()
) -> Secret:
    """`value`, whose gradient goes to `sources` by `gradient(cotangent, *sources)`, or nowhere."""
    return record(Alias(gradient), (value, *sources), value._node.type)


def snapshot(value: Any, dtype: DType | None = None) -> Array:
    """A private, contiguous copy of a plain value, in a supported dtype."""
    try:
        array = np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ShapeError(f"cannot make a tensor of this {type(value).__name__}: {error}") from None
    if isinstance(value, timedelta | np.timedelta64):
        raise ShapeError(
            "a duration goes only with a column of times. Arithmetic on times gives plain seconds, "
            "so give seconds here, as in 30 * 86400 or duration.total_seconds()"
        )
    if array.dtype.kind not in "biuf":
        raise ShapeError(f"expected numbers (not complex) or booleans, got dtype {array.dtype}")
    if type(value).__name__ == "MaskedArray" and np.ma.is_masked(value):
        raise ShapeError("masked arrays are not supported; fill this one first, with its .filled()")
    _check_rank(array.shape)
    return np.array(array, dtype=widen(array.dtype), order="C")


def constant(value: Any, dtype: DType | None = None) -> Secret:
    if isinstance(value, np.ndarray) and value.size > 1 and 0 in value.strides:
        # Keep a broadcast array as small as it is in memory.
        stored = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
        if stored.size < value.size:
            return _method("broadcast_to")(constant(stored, dtype), value.shape)
    array = snapshot(value, dtype)
    return record(Constant(array), (), TensorType(array.shape, array.dtype))


def as_secret(value: Any) -> Secret:
    """Any operand as a Secret: itself, a framework's tensor, or a plain value."""
    if isinstance(value, Secret):
        return value
    if not isinstance(value, np.ndarray | np.generic | int | float):
        if front := front_end_of(value):
            captured: Secret = front.capture(value)
            return captured
        if isinstance(value, list | tuple) and any(map(is_lazy, value)):
            return _method("stack")(value)
    return constant(value)


def is_lazy(value: Any) -> bool:
    """Whether this is or holds a Secret or a framework's tensor, so that NumPy must not read it."""
    if isinstance(value, int | float | np.ndarray | np.generic):
        return False
    if isinstance(value, list | tuple):
        return any(map(is_lazy, value))
    return isinstance(value, Secret) or front_end_of(value) is not None
