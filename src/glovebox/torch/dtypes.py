"""PyTorch's dtypes and the enclave's."""

import torch

from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from glovebox.errors import UnsupportedError

TORCH_DTYPES: dict[DType, torch.dtype] = {
    BOOL: torch.bool,
    INT32: torch.int32,
    INT64: torch.int64,
    FLOAT32: torch.float32,
    FLOAT64: torch.float64,
}
_ENCLAVE_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
# Held as int32. They can be moved, viewed and converted, but have no arithmetic.
NARROW = {dtype: torch.iinfo(dtype) for dtype in (torch.uint8, torch.int8, torch.int16)}


def enclave_dtype(dtype: torch.dtype) -> DType:
    """Raises UnsupportedError for one that the enclave cannot compute in."""
    if dtype in _ENCLAVE_DTYPES:
        return _ENCLAVE_DTYPES[dtype]
    if dtype.is_complex:
        remedy = "Keep the real and imaginary parts in two float tensors"
    elif dtype.is_floating_point:
        remedy = "Use float32: call .float() on the model or tensor before it goes to the device"
    else:
        remedy = "Convert the tensor with .long(), .float() or .bool() first"
    raise UnsupportedError(f"the enclave does not compute in {dtype}. {remedy}")


def stored_dtype(dtype: torch.dtype) -> DType:
    return INT32 if dtype in NARROW else enclave_dtype(dtype)
