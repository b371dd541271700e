"""Prints what each kernel allocates, as JSON. It runs with count_allocations.c preloaded."""

import ctypes
import functools
import gc
import json
import sys
from unittest import mock

import kernel_cases
import numpy as np
from numpy.lib.stride_tricks import as_strided
from threadpoolctl import threadpool_limits

from glovebox import _native
from glovebox.core.types import TensorType
from glovebox.primitives import compiled, factorizations
from glovebox.primitives.numpy_kernels import uncompiled

HELD, PEAK, REQUESTED = (
    ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in ("held", "peak", "requested")
)
# Sizes on both sides of each switch between kernels. LAPACK takes small matrices too slowly.
SMALL = [((40000,), 1, 1), ((60, 70), 3, 2), ((300,), 24, 32), ((50,), 33, 1), ((9,), 48, 8)]
LARGE = [((9,), 3, 2), ((), 2, 30000), ((3,), 128, 8), ((3,), 130, 70)]
LARGE += [((), 300, 3), ((), 768, 9)]
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": np.asfortranarray,
    "reversed": lambda x: np.flip(x),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "overlapping": lambda x: as_strided(x, x.shape, [x.itemsize] * x.ndim),
}


@functools.lru_cache(16)
def values(kind, type, name):
    random = np.random.default_rng(0)
    if kind == "wild":
        x = kernel_cases.wild(type, random)
    elif kind == "zeros":
        x = np.zeros(*type)
    elif kind == "sorted":
        x = np.sort(values("ordinary", type, name), None).reshape(type.shape)
    else:
        x = kernel_cases.ordinary(type, random, name)
    x.flags.writeable = False
    return x


def allocated(kernel, inputs, out):
    """The most bytes held at once, and the sum of the requests."""
    gc.disable()  # A collection would free what earlier code left, and lower the peak by chance.
    try:
        REQUESTED.value, start = 0, HELD.value
        PEAK.value = start
        kernel(*inputs, out=out)
        return PEAK.value - start, REQUESTED.value
    finally:
        gc.enable()


def measure(name, matrices, layouts, guarded=False):
    for op, types, result in kernel_cases.calls(name, 400, 600, matrices):
        op = op.constant_time(*[True] * len(types)) if guarded else op
        out, runs = np.empty(*result), {}
        matrix_name = name if name in kernel_cases.MATRIX_OPS else None
        for layout in layouts:
            kinds = ["ordinary", "wild", *["sorted", "zeros"] * (layout == "dense")]
            worlds = [[LAYOUTS[layout](values(k, x, matrix_name)) for x in types] for k in kinds]
            if not runs:  # NumPy and Python fill their caches on a first call.
                op.kernel(*worlds[0], out=out)
            runs[layout] = [allocated(op.kernel, inputs, out) for inputs in worlds]
        for place in (place for place in op.in_place if place < len(types)):
            if types[place] == result:
                inputs = [values("ordinary", x, None) for x in types]
                out[...], inputs[place] = inputs[place], out[...]
                runs[f"in place of {place}"] = [allocated(op.kernel, inputs, out)]
        call = f"{op} of {', '.join(map(str, types[:3]))}"
        yield {"call": call, "bound": op.scratch(result, *types), "runs": runs}


def control():
    """NumPy's stable sort, whose buffer comes from plain malloc."""
    x = [values(kind, TensorType((100000,), np.dtype("f8")), None) for kind in ("sorted", "wild")]
    return [allocated(lambda x, out: x.argsort(kind="stable"), [lane], None)[0] for lane in x]


def main(names):
    report = {"control": control()}
    for name in names:
        is_matrix_op, report[name] = name in kernel_cases.MATRIX_OPS, []
        for threads in (1, 2) if is_matrix_op or name == "matmul" else (1,):
            for target in (_native.targets[0], None)[: 1 + is_matrix_op]:
                matrices = SMALL + LARGE[:-1] if target else LARGE
                # The threads of BLAS wait for each other by spinning: slow, on a busy machine.
                layouts = LAYOUTS if threads == 1 else ["reversed"]
                with threadpool_limits(threads), kernel_cases.linalg_kernels(target):
                    setting = {"threads": threads, "core": bool(target)}
                    report[name] += [x | setting for x in measure(name, matrices, layouts)]
                    if is_matrix_op and target:
                        twins = measure(name, SMALL[2:] + LARGE, ["reversed"], guarded=True)
                        report[name] += [x | setting for x in twins]
                        with mock.patch.object(factorizations, "lapack_for", lambda n: None):  # noqa: PT008
                            in_enclave = measure(name, LARGE[-1:], ["reversed"])
                            report[name] += [x | setting for x in in_enclave]
        if issubclass(kernel_cases.KERNELS[name], compiled.Compiled):
            setting = {"threads": 1, "core": False}
            with threadpool_limits(1), mock.patch.object(compiled, "kernels", uncompiled):
                report[name] += [x | setting for x in measure(name, [], LAYOUTS)]
        if name in ("argsort", "sort", "gather", "scatter_add"):
            with threadpool_limits(1):
                twins = measure(name, [], ["reversed"], guarded=True)
                report[name] += [x | {"threads": 1, "core": True, "twin": True} for x in twins]
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    _native.flush_denormals()
    with np.errstate(all="ignore"):
        main(sys.argv[1:])
