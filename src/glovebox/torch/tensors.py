"""The tensor subclass that stands for a value in an enclave."""

import copy
from typing import Any

import torch

from glovebox.core.secret import Secret
from glovebox.errors import Error, UnsupportedError
from glovebox.ops.encodings import calling_modules
from glovebox.torch import internals
from glovebox.torch.dtypes import TORCH_DTYPES
from glovebox.torch.geometry import Geometry, dense
from glovebox.torch.graph import LazyGraph, SecretStorage
from glovebox.torch.provenance import DataOrigin
from glovebox.torch.reading import is_free, to_host
from glovebox.torch.values import LazyValue

OWN_ATTRIBUTES = ("store", "geometry")


class SecretTensor(torch.Tensor):  # type: ignore[misc]
    """A view of a `store`. `devices` gives the class its `__torch_dispatch__`."""

    store: SecretStorage
    geometry: Geometry

    __torch_function__ = internals.no_torch_function

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, SecretTensor):
            raise UnsupportedError(
                f"the data of a tensor on {self.device} must be there too. Assign "
                "other.to(device), or move a whole model with model.cpu()"
            )
        rebind(self, other.store, other.geometry)

    def tolist(self) -> Any:
        return to_host(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the values, if the grants allow it."""
        return to_host(self).numpy()

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        """Glovebox's own functions would take it for a plain array, and spend budget to read it."""
        if len(calling_modules()) > 1:
            raise UnsupportedError(
                "tables, box.export and the functions in gb take Secrets, and this is a PyTorch "
                "tensor on the enclave. Pass gb.torch.secret(tensor)"
            )
        return super().__array__(dtype)

    def __repr__(self) -> str:
        """Shows the values only where that spends no budget, as debuggers call this unasked."""
        try:
            if is_free(self):
                return str(self)
        except Error:
            pass
        size = tuple(self.shape)
        return f"tensor(<secret>, size={size}, dtype={self.dtype}, device='{self.device}')"

    def __str__(self) -> str:
        extra = f", device='{self.device}'"
        if self.grad_fn is not None:
            extra += f", grad_fn=<{type(self.grad_fn).__name__}>"
        elif self.requires_grad:
            extra += ", requires_grad=True"
        return f"{str(to_host(self)).removesuffix(')')}{extra})"

    def __format__(self, format_spec: str) -> str:
        return format(to_host(self), format_spec) if format_spec or not self.ndim else str(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` writes a CPU tensor, if the grants allow it."""
        plain = to_host(self).requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> "SecretTensor":
        return self._with_attributes(view_of(self.store, self.geometry), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SecretTensor":
        """Values are immutable, so the copy takes no memory until one of the two is written."""
        if not self.is_leaf:
            raise RuntimeError("only a leaf tensor can be deep-copied; detach it first")
        if id(self.store) not in memo:
            self.store.prepare()
            memo[id(self.store)] = store = SecretStorage(self.store.graph, self.store.geometry)
            store.replace(self.store.value)
            store.source, store.learnt = self.store.source, self.store.learnt
        result = view_of(memo[id(self.store)], self.geometry)
        others = {name: x for name, x in vars(self).items() if name not in OWN_ATTRIBUTES}
        result.grad = copy.deepcopy(self.grad, memo)
        return self._with_attributes(result, copy.deepcopy(others, memo))

    def _with_attributes(self, other: "SecretTensor", attributes: Any) -> "SecretTensor":
        other.__dict__.update(attributes)
        other.requires_grad_(self.requires_grad)
        return other


def view_of(store: SecretStorage, geometry: Geometry) -> SecretTensor:
    """A tensor on a storage, whose value is not touched."""
    shape, strides, offset, dtype = geometry
    tensor: SecretTensor = internals.make_wrapper(
        SecretTensor, shape, strides, offset, None, dtype, torch.strided, store.graph.device
    )
    tensor.store, tensor.geometry = store, geometry
    return tensor


def view_like(base: SecretTensor, store: SecretStorage, geometry: Geometry) -> SecretTensor:
    """As `view_of`, but an inference tensor exactly if `base` is one."""
    if (inference := base.is_inference()) == torch.is_inference_mode_enabled():
        return view_of(store, geometry)
    with torch.inference_mode(inference):
        return view_of(store, geometry)


def rebind(tensor: SecretTensor, store: SecretStorage, geometry: Geometry) -> SecretTensor:
    """Make a tensor another view, in place."""
    internals.set_metadata(tensor, view_like(tensor, store, geometry))
    tensor.store, tensor.geometry = store, geometry
    return tensor


def tensor_of(
    graph: LazyGraph,
    secret: Secret,
    geometry: Geometry | None = None,
    source: DataOrigin | None = None,
) -> SecretTensor:
    """A tensor with a storage of its own. The Secret may be a placeholder, in a `Rehearsal`."""
    geometry = geometry or dense(secret.shape, TORCH_DTYPES[secret.dtype])
    store = SecretStorage(graph, geometry, source=source)
    store.replace(LazyValue.of(secret))
    return view_of(store, store.geometry)
