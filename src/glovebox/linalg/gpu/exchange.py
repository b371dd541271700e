"""Takes the caller's arrays into CuPy and gives results back, in stream order, never waiting."""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from glovebox.core.types import FLOAT32, FLOAT64, require
from glovebox.errors import ShapeError, UnsupportedError

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's device types.

Computation = Callable[..., Sequence[Any]]

# Memory that one library could reuse while another's stream still reads it, with a test of whether
# that is over. The next call releases it: a stream callback must not, since freeing calls CUDA.
_held: list[tuple[Callable[[], bool], object]] = []
_held_lock = threading.Lock()


class _StreamHandle(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


def owns(x: Any) -> bool:
    """Whether `x` is an array in CUDA memory."""
    locate = getattr(type(x), "__dlpack_device__", None)
    return locate is not None and locate(x)[0] in (_CUDA, _CUDA_MANAGED)


def run(compute: Computation, *operands: Any) -> list[Any]:
    """`compute(cupy, *arrays)` on the operands' device and stream, as arrays of their library.

    `compute` gets CuPy arrays of one floating dtype, and must not write to them.
    """
    cupy = _import_cupy()
    devices = sorted({int(x.__dlpack_device__()[1]) for x in operands})
    require(len(devices) == 1, f"the operands are on GPUs {devices}; move them to one device")
    routes = {_route(cupy, x) for x in operands}
    require(len(routes) == 1, "the operands belong to different libraries; convert one of them")
    with _held_lock:
        _held[:] = [entry for entry in _held if not entry[0]()]
    with cupy.cuda.Device(devices[0]):
        return routes.pop()(cupy, compute, operands)


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise UnsupportedError(
            "linear algebra on GPU arrays needs CuPy: pip install 'glovebox-ml[cuda]'"
        ) from error
    return cupy


def _route(cupy: Any, x: Any) -> Callable[[Any, Computation, Sequence[Any]], list[Any]]:
    if isinstance(x, cupy.ndarray):
        return _run_for_cupy
    torch = sys.modules.get("torch")
    return _run_for_torch if torch and isinstance(x, torch.Tensor) else _run_for_other


def _run_for_cupy(cupy: Any, compute: Computation, operands: Sequence[Any]) -> list[Any]:
    return list(compute(cupy, *_floating(operands)))


def _run_for_torch(cupy: Any, compute: Computation, operands: Sequence[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    for x in operands:
        tangent = torch.autograd.forward_ad.unpack_dual(x).tangent
        if (x.requires_grad and torch.is_grad_enabled()) or tangent is not None:
            raise UnsupportedError(
                "gb.linalg has no gradients for PyTorch tensors, and this one requires grad; "
                "pass tensor.detach() if none is needed"
            )
    device = operands[0].device
    address = torch.cuda.current_stream(device).cuda_stream
    streams = cupy.cuda.Stream
    stream = streams.from_external(_StreamHandle(address)) if address else streams.null
    memory = _TorchMemory(cupy, torch, device)
    with stream, cupy.cuda.using_allocator(memory.allocate):
        # DLPack cannot express a view that PyTorch negates lazily.
        views = [_view(cupy, x.detach().resolve_neg()) for x in operands]
        return [memory.as_tensor(x) for x in compute(cupy, *_floating(views))]


class _TorchMemory:
    """Has CuPy work in PyTorch's own memory, the only kind that Tensor.record_stream protects."""

    def __init__(self, cupy: Any, torch: Any, device: Any) -> None:
        self._cuda, self._torch, self._device = cupy.cuda, torch, device
        self._blocks: dict[int, weakref.ref[Any]] = {}

    def allocate(self, size: int) -> Any:
        block = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        address = block.data_ptr()
        self._blocks[address] = weakref.ref(block)
        memory = self._cuda.UnownedMemory(address, size, block, self._device.index)
        return self._cuda.MemoryPointer(memory, 0)

    def as_tensor(self, x: Any) -> Any:
        """Copies only an array that is not the whole of a block, in C order."""
        reference = self._blocks.get(x.data.ptr)
        block = reference() if reference and x.size and x.flags.c_contiguous else None
        if block is None or block.nbytes != x.nbytes:
            return self._torch.from_dlpack(x).clone()
        dtype = self._torch.float32 if x.dtype == FLOAT32 else self._torch.float64
        # Detached, since autograd restricts what may be done in place to a view.
        return block.view(dtype).view(x.shape).detach()


def _run_for_other(cupy: Any, compute: Computation, operands: Sequence[Any]) -> list[Any]:
    """On CuPy's current stream. DLPack makes it wait for the operands, and readers wait for it."""
    views = [_view(cupy, x) for x in operands]
    results = compute(cupy, *_floating(views))
    finished = cupy.cuda.Event(disable_timing=True)
    finished.record()
    _hold(lambda: finished.done, views)
    if not hasattr(operands[0], "__array_namespace__"):
        return list(results)
    library = operands[0].__array_namespace__()
    return [_adopt(library.from_dlpack(x)) for x in results]


def _adopt(result: Any) -> Any:
    if not hasattr(result, "is_ready"):
        return result
    # JAX reads on a stream that CuPy's pool knows nothing of, so it gets a copy. The caller may
    # donate or delete that, so a value computed from it tells when the copying is over.
    copy = result.copy()
    _hold(copy.any().is_ready, result)
    return copy


def _hold(is_over: Callable[[], bool], memory: object) -> None:
    with _held_lock:
        _held.append((is_over, memory))


def _view(cupy: Any, x: Any) -> Any:
    try:
        return cupy.from_dlpack(x)
    except (TypeError, NotImplementedError) as error:  # How CuPy refuses a dtype that it lacks.
        raise _unsupported(x.dtype) from error


def _floating(arrays: Sequence[Any]) -> list[Any]:
    for x in arrays:
        if x.dtype.kind not in "biuf":
            raise _unsupported(x.dtype)
    single = all(x.dtype.kind == "f" and x.dtype.itemsize <= 4 for x in arrays)
    return [x.astype(FLOAT32 if single else FLOAT64, copy=False) for x in arrays]


def _unsupported(dtype: object) -> ShapeError:
    return ShapeError(f"dtype {dtype} is not supported; convert to float32 or float64")
