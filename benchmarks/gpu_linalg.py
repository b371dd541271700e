"""Checks gb.linalg on a CUDA GPU, then times logdet_inverse beside cuBLAS, PyTorch and JAX.

    PYTHONPATH=src python benchmarks/gpu_linalg.py [--only check | --only time]

Needs NumPy, SciPy and CuPy; PyTorch and JAX are used if present. Exits with 1 if a check fails.
"""

import argparse
import functools
import importlib
import importlib.util
import itertools
import os
import statistics
import sys
import time
import traceback

import numpy as np
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import glovebox as gb
from glovebox.linalg import gpu

DTYPES = (np.float32, np.float64)
SIZES = (*range(1, 35), 40, 41, 48, 49, 63, 64, 65, 96, 97, 100, 101, 127, 128, 129, 160, 161, 200)
LARGE_SIZES = (192, 193, 224, 225, 256, 257, 512, 513, 1024, 1025, 2048, 2049)
ACCURACY_SIZES = (4, 16, 32, 100, 200, 230)
COUNTS = (65_536, 262_144, 524_289)
TIMED = ((100_000, 4), (40_000, 8), (10_000, 16), (4_000, 32), (777, 100), (8, 512))
ALSO_TIMED = ((1, 4), (4_000_000, 4), (100_000, 32), (2_000, 64), (500, 200), (1, 1024), (1, 2048))
STALL = """extern "C" __global__ void stall(long long cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""


def well_conditioned(batch, n, dtype):
    """Dominant entries of either sign, in shuffled rows: every step has to pivot."""
    rng = np.random.default_rng(n)
    a = rng.uniform(-1, 1, (batch, n, n)) + np.eye(n) * (n + 1) * rng.choice([-1, 1], (batch, n, 1))
    order = rng.random((batch, n)).argsort(axis=1)
    return (np.take_along_axis(a, order[:, :, None], axis=1) / (n + 1)).astype(dtype)


def assert_close(found, wanted, dtype):
    tolerance = 500 * np.finfo(dtype).eps
    assert (found.shape, found.dtype) == (wanted.shape, dtype)
    assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


# In the checks of values, `run(name, *arrays)` calls a function, from and to NumPy arrays.


def check_inversion(run, dtype, batch, n):
    a = well_conditioned(batch, n, dtype)
    sign, logdet = np.linalg.slogdet(a.astype(float))
    found = (*run("logdet_inverse", a), *run("slogdet", a))
    for x, wanted in zip(
        found, (logdet, np.linalg.inv(a.astype(float)), sign, logdet), strict=True
    ):
        assert_close(x, wanted, dtype)


def check_other_functions(run, dtype, batch, n):
    a = well_conditioned(batch, n, dtype)
    wide, b = a.astype(float), np.random.default_rng(0).normal(size=(batch, n, 3)).astype(dtype)
    assert_close(run("det", a), np.linalg.det(wide), dtype)
    assert_close(run("inv", a), np.linalg.inv(wide), dtype)
    assert_close(run("solve", a, b), np.linalg.solve(wide, b), dtype)
    factor, below = np.linalg.cholesky(wide @ wide.mT), np.tri(n, dtype=bool)
    assert_close(run("cholesky", np.where(below, a @ a.mT, np.nan)), factor, dtype)
    for lower, triangle, read in ((True, factor, below), (False, factor.mT, below.T)):
        found = run(
            "solve_triangular", np.where(read, triangle, np.nan).astype(dtype), b, lower=lower
        )
        assert_close(found, np.linalg.solve(triangle, b), dtype)


def check_known_values(run, dtype):
    for a, sign, logdet in (
        (np.ones((4, 4)), 0, -np.inf),
        (np.zeros((2, 2)), 0, -np.inf),
        ([[2, 1], [4, 3]], 1, 0.693147),
        ([[0, 2], [3, 0]], -1, 1.791759),
        (np.eye(200) * 0.001, 1, -1381.551),
        (np.eye(200) * 1000, 1, 1381.551),
        (np.eye(128) * 1e30, 1, 8841.927),
        (np.eye(32) * 1e-30, 1, -2210.482),
    ):
        assert_allclose(run("slogdet", np.array(a, dtype)), (sign, logdet), rtol=1e-6)
    assert run("det", np.array([[2, 1], [4, 3]], dtype)) == 2
    factor = run("cholesky", np.array([[4, 2], [2, 3]], dtype))
    assert_allclose(2 * np.log(factor.diagonal()).sum(), 2.079442, rtol=1e-6)
    eye, b = np.eye(2, dtype=dtype), np.array([[2, 4], [8, 12]], dtype)
    assert_array_equal(run("solve", np.stack([2 * eye, 4 * eye]), b), [b / 2, b / 4])
    for place, value in itertools.product(range(4), (np.nan, np.inf)):
        a = np.array([[2, 1], [4, 3]], dtype)
        a.flat[place] = value
        found = (*run("slogdet", a), *run("logdet_inverse", a), run("solve", a, b))
        assert all(np.isnan(x).all() for x in found)


def check_empty_shapes(run, dtype):
    for shape in ((0, 0), (3, 0, 0), (0, 3, 3)):
        a, ones = np.zeros(shape, dtype), np.ones(shape[:-2], dtype)
        b = np.zeros((*shape[:-1], 2), dtype)
        found = (*run("slogdet", a), run("det", a), *run("logdet_inverse", a), run("cholesky", a))
        found += (run("solve", a, b), run("solve_triangular", a, b, lower=True))
        for x, wanted in zip(found, (ones, 0 * ones, ones, 0 * ones, a, a, b, b), strict=True):
            assert_array_equal(x, wanted, strict=True)


def check_bad_matrices(run, dtype, n):
    """Between 2I and 4I: a singular matrix, one with a NaN too, and one with an infinity."""
    eye = np.eye(n, dtype=dtype)
    a = np.stack([2 * eye, np.ones_like(eye), 0 * eye, eye, 4 * eye])
    a[2, -1, 0], a[3, -1, -1] = np.nan, np.inf
    scale = np.array([2, np.nan, np.nan, np.nan, 4], dtype)[:, None, None]
    logs = [n * np.log(2), -np.inf, np.nan, np.nan, n * np.log(4)]
    logdet, inverse = run("logdet_inverse", a)
    assert_allclose(logdet, logs, rtol=1e-6)
    assert_allclose(run("slogdet", a), ([1, 0, np.nan, np.nan, 1], logs), rtol=1e-6)
    assert_array_equal(run("det", a[1:4]), [0, np.nan, np.nan])
    assert_array_equal(inverse, eye / scale)
    assert_allclose(run("solve", a, eye), eye / scale, rtol=1e-6)
    a[1, -1, -1] = 0
    assert_allclose(run("cholesky", a), eye * np.sqrt(scale), rtol=1e-6)
    assert_allclose(run("solve_triangular", a, eye, lower=True), eye / scale, rtol=1e-6)
    assert_allclose(run("solve_triangular", a.mT, eye, lower=False), eye / scale, rtol=1e-6)


def check_equal_rows(run, dtype, n):
    a = np.random.default_rng(n).normal(size=(5, n, n)).astype(dtype)
    a[:, -1] = a[:, 0]
    assert_array_equal(run("slogdet", a), ([0] * 5, [-np.inf] * 5))
    assert np.isnan(run("inv", a)).all()
    assert np.isnan(run("solve", a, a)).all()


def check_scaled_rows(run, dtype, n):
    """A row and its multiple by a power of two cancel too, in whichever step one is the pivot."""
    a = np.random.default_rng(n).normal(size=(4, n, n)).astype(dtype)
    a[:, -1] = a[:, 0] * np.array([[-1], [2], [-0.25], [2**-20]], dtype)
    assert_array_equal(run("slogdet", a), ([0] * 4, [-np.inf] * 4))


def check_small_updates(run, dtype, n):
    """Each step changes the diagonal by too little to survive rounding, unless steps are summed."""
    a = np.full((n, n), np.sqrt(np.finfo(dtype).eps / 6), dtype)
    np.fill_diagonal(a, 1)
    small = float(a[0, 1])
    wanted = (n - 1) * np.log1p(-small) + np.log1p((n - 1) * small)
    assert_allclose(run("slogdet", a), (1, wanted), rtol=0.25)


def check_pivoting(run, dtype, n):
    """Shuffled diagonals of very different sizes: only one row can be each step's pivot."""
    rng = np.random.default_rng(n)
    diagonal = rng.choice([-1, 1], (4, n)) * 2.0 ** rng.integers(-60, 60, (4, n))
    shuffles = np.eye(n)[rng.random((4, n)).argsort(axis=1)]
    a = (shuffles * diagonal[:, None]).astype(dtype)
    assert_allclose(run("slogdet", a), np.linalg.slogdet(a.astype(float)), rtol=1e-6, atol=1e-9)
    assert_array_equal(run("inv", a), (shuffles / diagonal[:, None]).mT)


def refined_inverse(a):
    """Newton steps in extended precision: float64 alone is no better than what it would judge."""
    wide, x = a.astype(np.longdouble), np.linalg.inv(a.astype(float)).astype(np.longdouble)
    for _ in range(3):
        x += x @ (np.eye(a.shape[-1]) - wide @ x)
    return x


def extended_logdet(a):
    a, total = a.astype(np.longdouble), 0
    while len(a):
        p = np.abs(a[:, 0]).argmax()
        a[[0, p]] = a[[p, 0]]
        total += np.log(np.abs(a[0, 0]))
        a = a[1:, 1:] - np.outer(a[1:, 0] / a[0, 0], a[0, 1:])
    return total


def check_accuracy(run, dtype, hard, n):
    """The errors, and the residual a @ inverse - I, are within 10 times LAPACK's."""
    condition = (1e5 if dtype == np.float32 else 1e12) if hard else 10
    noise = np.random.default_rng(n).normal(size=(2, 4 if n > 32 else 16, n, n))
    left, right = np.linalg.qr(noise).Q
    a = (left * np.geomspace(1, 1 / condition, n) @ right).astype(dtype)
    getrf, getri = scipy.linalg.get_lapack_funcs(["getrf", "getri"], [a[0]])
    factors = [getrf(x)[:2] for x in a]
    lapack = (
        np.array([np.log(np.abs(lu.diagonal())).sum() for lu, _ in factors]),
        np.array([getri(*factor)[0] for factor in factors]),
    )
    exact = np.array([extended_logdet(x) for x in a]), refined_inverse(a)
    found = run("logdet_inverse", a)
    for ours, theirs, truth in zip(found, lapack, exact, strict=True):
        assert np.abs(ours - truth).max() <= 10 * np.abs(theirs - truth).max()
    ours, theirs = (np.abs(a.astype(float) @ x - np.eye(n)).max() for _, x in (found, lapack))
    assert ours <= 10 * theirs


def check_broadcasting(run, dtype):
    a = np.tril(well_conditioned(2, 3, dtype) + 3 * np.eye(3, dtype=dtype))[:, None]
    b = np.arange(24, dtype=dtype).reshape(4, 3, 2)
    assert_close(run("solve_triangular", a, b, lower=True), np.linalg.solve(a, b), dtype)
    a = well_conditioned(2, 3, dtype)[:, None]
    assert_close(run("solve", a, b), np.linalg.solve(a, b), dtype)
    assert_close(run("solve", a[0, 0], b[0, :, :1]), np.linalg.solve(a[0, 0], b[0, :, :1]), dtype)


def check_stream_order(cupy, library):
    """The operand is written late, behind a stall. The call must neither run early nor wait."""
    a = well_conditioned(1000, 8, np.float32)
    stall = cupy.RawKernel(STALL, "stall")
    stream = library.cuda.Stream() if library is not cupy else cupy.cuda.Stream(non_blocking=True)
    handle = None if library is cupy else gpu.exchange._StreamHandle(stream.cuda_stream)
    same_stream = stream if library is cupy else cupy.cuda.Stream.from_external(handle)
    operands = [a, a @ a.mT, np.tril(a @ a.mT), well_conditioned(2, 200, np.float32)]
    values = [library.from_dlpack(cupy.asarray(x)) for x in operands]
    for cycles in (0, 0, 2 * 10**9):  # The first rounds compile, and fill the memory pools.
        late = [library.zeros_like(x) for x in values]
        cupy.cuda.Device().synchronize()
        with same_stream:
            stall((1,), (1,), (np.int64(cycles),))
            stalled = same_stream.record()
        with stream if library is cupy else library.cuda.stream(stream):
            for x, value in zip(late, values, strict=True):
                x += value
            found = [gpu.inv(late[0]), gpu.solve(late[0], late[0]), gpu.cholesky(late[1])]
            found += [gpu.solve_triangular(late[2], late[2], True), gpu.inv(late[3])]
        waited = stalled.done
        stream.synchronize()
        found = [to_numpy(x) for x in found]
    eye = np.broadcast_to(np.eye(8), a.shape)
    wanted = [
        np.linalg.inv(a),
        eye,
        np.linalg.cholesky(operands[1]),
        eye,
        np.linalg.inv(operands[3]),
    ]
    for x, reference in zip(found, wanted, strict=True):
        assert_close(x, reference, np.float32)
    assert not waited, "the host waited for the stream"


def check_strides(cupy):
    a = well_conditioned(6, 5, np.float64)
    for view in (lambda x: x.swapaxes(1, 2), lambda x: x[::2, ::-1], lambda x: x[1:, :, ::-1]):
        assert_close(gpu.inv(view(cupy.asarray(a))).get(), np.linalg.inv(view(a)), np.float64)


def check_torch_gradient(torch):
    try:
        gpu.inv(torch.eye(2, device="cuda", requires_grad=True))
    except gb.UnsupportedError:
        return
    raise AssertionError("a gradient was dropped silently")


def check_torch_results(torch):
    """They outlive later calls, are ordinary tensors, and give their memory back."""
    a = torch.from_numpy(well_conditioned(1000, 8, np.float32)).cuda()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        found = [gpu.inv(a.mT), gpu.solve(a, a), gpu.inv(2 * a)]
    assert_close(to_numpy(found[0]), np.linalg.inv(to_numpy(a).mT), np.float32)
    assert torch.cuda.memory_allocated() >= before + 3 * a.nbytes
    found[0].mul_(torch.ones(8, device="cuda", requires_grad=True))
    del found
    assert torch.cuda.memory_allocated() == before


def to_numpy(x):
    return x.get() if hasattr(x, "get") else np.asarray(x.cpu() if hasattr(x, "cpu") else x)


def runner(to_device):
    def run(name, *arrays, **options):
        operands = [to_device(np.array(x, order="C")) for x in arrays]
        found = getattr(gb.linalg, name)(*operands, **options)
        results = found if isinstance(found, tuple) else (found,)
        assert all(type(x) is type(operands[0]) and gpu.owns(x) for x in results)
        return tuple(map(to_numpy, found)) if isinstance(found, tuple) else to_numpy(found)

    return run


def checks(cupy, torch, jax):
    """(label, function, arguments) for every check that the installed libraries allow."""
    runs = {"CuPy": runner(cupy.asarray)}
    if torch:
        runs["PyTorch"] = runner(lambda x: torch.from_numpy(x).cuda())
    if jax:
        runs["JAX"] = runner(jax.numpy.asarray)
    for (library, run), dtype in itertools.product(runs.items(), DTYPES):
        cases = [(check_known_values,), (check_empty_shapes,), (check_broadcasting,)]
        cases += [(check_bad_matrices, n) for n in (4, 33, 129, 200, 230)]
        cases += [(check_equal_rows, n) for n in (4, 32, 128, 200, 230)]
        cases += [(check_other_functions, 7, n) for n in (1, 4, 33, 129)]
        if library == "CuPy":
            cases += [(check_inversion, 131, n) for n in SIZES]
            cases += [(check_inversion, count, n) for count in COUNTS for n in (2, 8)]
            cases += [(check_other_functions, count, 2) for count in COUNTS]
            cases += [(check_inversion, 65_537, 33)]
            cases += [(check_inversion, 2, n) for n in LARGE_SIZES]
            cases += [(check_bad_matrices, LARGE_SIZES[-1])]
            cases += [(check_scaled_rows, n) for n in (4, 100, 230, 600, 1100)]
            cases += [(check_small_updates, n) for n in (230, 600)]
            cases += [(check_pivoting, n) for n in (3, 32, 100, 200, 600)]
            cases += [(check_accuracy, hard, n) for hard in (0, 1) for n in ACCURACY_SIZES]
        for check, *sizes in cases:
            yield f"{library} {dtype.__name__} {sizes}", check, (run, dtype, *sizes)
    yield "CuPy", check_strides, (cupy,)
    yield "CuPy", check_stream_order, (cupy, cupy)
    if torch:
        yield "PyTorch", check_stream_order, (cupy, torch)
        yield "PyTorch", check_torch_gradient, (torch,)
        yield "PyTorch", check_torch_results, (torch,)


def median_ms(cupy, sides, turns=3, calls=8):
    """From an idle device until the results are ready, so the host's time to enqueue is included.

    `sides` maps a name to a function and its operands. The sides take turns.
    """
    synchronize = cupy.cuda.Device().synchronize
    times = {name: [] for name in sides}
    operands = {name: itertools.cycle(inputs) for name, (_, inputs) in sides.items()}
    for _, (name, (function, _)) in itertools.product(range(turns), sides.items()):
        for call, x in enumerate(itertools.islice(operands[name], calls + 1)):
            synchronize()
            start = time.perf_counter()
            function(x)
            synchronize()
            elapsed = time.perf_counter() - start
            if call:  # The first one compiles, or finds the caches cold.
                times[name].append(1000 * elapsed)
                if elapsed > 0.05:
                    break
    return {name: statistics.median(each) for name, each in times.items()}


def with_cublas(cupy, a):
    # One factorization, of the transpose: it gives the same results without any copy but this.
    count, n, _ = a.shape
    lu, inverse = a.copy(), cupy.empty_like(a)
    pivots, status = cupy.empty((count, n), np.int32), cupy.empty(count, np.int32)
    pointers = [gpu.vendor._pointers(cupy, x) for x in (lu, inverse)]
    lu_at, inverse_at, pivots_at, status_at = (x.data.ptr for x in (*pointers, pivots, status))
    handle = cupy.cuda.device.get_cublas_handle()
    routine = functools.partial(gpu.vendor._routine, cupy.cuda.cublas, a)
    routine("getrfBatched")(handle, n, lu_at, n, pivots_at, status_at, count)
    routine("getriBatched")(handle, n, lu_at, n, pivots_at, inverse_at, n, status_at, count)
    logs = cupy.log(cupy.abs(lu.diagonal(0, 1, 2)))
    return logs @ cupy.ones(n, a.dtype), inverse  # CuPy's sum is slow over many short rows.


def with_torch(torch, a):
    return torch.linalg.slogdet(a), torch.linalg.inv_ex(a)


def with_torch_and_one_lu(torch, a):
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    eye = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand_as(a)
    return lu.diagonal(0, 1, 2).abs().log().sum(1), torch.linalg.lu_solve(lu, pivots, eye)


def with_jax_and_one_lu(jax, a):
    lu, pivots = jax.scipy.linalg.lu_factor(a)
    inverse = jax.scipy.linalg.lu_solve((lu, pivots), jax.numpy.eye(len(a), dtype=a.dtype))
    return jax.numpy.log(abs(lu.diagonal())).sum(), inverse


def time_all(cupy, torch, jax):
    ours = gb.linalg.logdet_inverse
    sides = {"Glovebox": (ours, cupy), "cuBLAS": (functools.partial(with_cublas, cupy), cupy)}
    if torch:
        sides["PyTorch"] = functools.partial(with_torch, torch), torch
        sides["PyTorch, one LU"] = functools.partial(with_torch_and_one_lu, torch), torch
        sides["Glovebox on tensors"] = ours, torch
    if jax:
        compiled = jax.jit(jax.vmap(functools.partial(with_jax_and_one_lu, jax)))
        sides["JAX, one LU"] = lambda a: jax.block_until_ready(compiled(a)), jax.numpy
        sides["Glovebox on JAX arrays"] = lambda a: jax.block_until_ready(ours(a)), jax.numpy
    print(
        f"\nlogdet_inverse, median ms\n| dtype | batch x n | {' | '.join(sides)} | Times faster |"
    )
    print("|---" * (len(sides) + 3) + "|")
    for dtype, (count, n) in itertools.product(DTYPES, TIMED + ALSO_TIMED):
        copies = min(32, 1 + 2**27 // (count * n * n * dtype().nbytes))  # To outgrow the L2 cache.
        arrays = [cupy.random.standard_normal((count, n, n), dtype) for _ in range(copies)]
        operands = {
            name: (function, arrays if library is cupy else list(map(library.from_dlpack, arrays)))
            for name, (function, library) in sides.items()
        }
        times = median_ms(cupy, operands)
        ratio = min(ms for name, ms in times.items() if "Glovebox" not in name) / times["Glovebox"]
        cells = " | ".join(f"{ms:.3f}" for ms in times.values())
        print(f"| {dtype.__name__} | {count:,} x {n} | {cells} | {ratio:.1f} |", flush=True)


def optional(name, has_gpu):
    module = importlib.import_module(name) if importlib.util.find_spec(name) else None
    usable = module is not None and has_gpu(module)
    print(
        f"{name} {module.__version__}" if usable else f"{name}: skipped, missing or without a GPU"
    )
    return module if usable else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["check", "time"])
    only = parser.parse_args().only
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_ENABLE_X64", "true")
    torch = optional("torch", lambda torch: torch.cuda.is_available())
    jax = optional("jax", lambda jax: jax.default_backend() == "gpu")
    cupy = optional("cupy", lambda cupy: cupy.cuda.is_available())
    if not cupy:
        sys.exit("this script needs CuPy and a CUDA GPU")
    print(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())

    cases = [] if only == "time" else list(checks(cupy, torch, jax))
    failed, start = 0, time.perf_counter()
    for label, check, arguments in cases:
        try:
            check(*arguments)
        except Exception:
            failed += 1
            print(f"FAILED {check.__name__}: {label}\n{traceback.format_exc()}", flush=True)
    elapsed = time.perf_counter() - start
    if only != "check":
        time_all(cupy, torch, jax)
    print(f"{len(cases) - failed} of {len(cases)} checks passed in {elapsed:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
