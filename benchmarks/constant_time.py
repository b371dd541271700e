"""Times every op, and every request that touches cells, on different values, as dudect does.

Each sample is of a class chosen at random: random values, one fixed draw of them, or one of the
hostile classes of tests/timing_cases.py. Welch's t compares each class with the random one, on all
samples and on the fastest 90% and 50%. The exit status is 1 if any |t| reaches 4.5. Run nothing
else meanwhile.
"""

import argparse
import functools
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from timing import machine

from glovebox.core import native
from glovebox.core.program import Instruction, Program, check
from glovebox.core.types import FLOAT32, FLOAT64, INT32, TensorType
from glovebox.enclave.executor import Frame, allocate
from glovebox.enclave.memory import keep_freed_memory
from glovebox.enclave.planner import plan

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import kernel_cases
import timing_requests
from timing_cases import CLASSES, Trial, filled

LIMIT = 4.5
CROPS = 100, 90, 50
HOSTILE = [kind for kind in CLASSES if kind != "ordinary"]
KINDS = ["random", "fixed", *HOSTILE]
SHARES = [1 / 4, 1 / 4, *[1 / 2 / len(HOSTILE)] * len(HOSTILE)]
NAMES = [*sorted(kernel_cases.KERNELS), *timing_requests.TRIALS, "shares"]
# The most bytes of distinct random inputs, and of the inputs that are laid out ahead of a batch.
POOL_BYTES, BATCH_BYTES = 4 << 20, 8 << 20


def sample(trial: Trial, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The class and the nanoseconds of each of `count` calls.

    A batch's inputs are laid out first, in the order of their use. So from then on no instruction
    or address depends on a class, unless the call's own do.
    """
    size = sum(buffer.nbytes for buffer in trial.buffers)
    draws, batch = (int(np.clip(most // size, 4, 256)) for most in (POOL_BYTES, BATCH_BYTES))
    made = [trial.make(kind, random) for kind in ["ordinary", *HOSTILE, *["ordinary"] * draws]]
    pools = [np.stack(x).reshape(len(made), -1).view(np.uint8) for x in zip(*made, strict=True)]
    staged = [np.empty((batch, pool.shape[1]), np.uint8) for pool in pools]
    targets = [buffer.reshape(-1).view(np.uint8).data for buffer in trial.buffers]
    slots = [[(to, x[i].data) for to, x in zip(targets, staged, strict=True)] for i in range(batch)]

    kinds = random.choice(len(KINDS), batch + count, p=SHARES)  # The first batch only warms up.
    picks = np.where(kinds, kinds - 1, len(made) - 1 - random.integers(draws, size=len(kinds)))
    before, call, clock, times = trial.before, trial.call, time.perf_counter_ns, []
    gc.disable()
    for first in range(0, len(picks), batch):
        chosen = picks[first : first + batch]
        for pool, stage in zip(pools, staged, strict=True):
            pool.take(chosen, 0, stage[: len(chosen)], "clip")
        for copies in slots[: len(chosen)]:
            for target, source in copies:
                target[:] = source
            before()
            start = clock()
            call()
            times.append(clock() - start)
        gc.collect(0)
    gc.enable()
    return kinds[batch:], np.array(times[batch:], float)


def welch(a: np.ndarray, b: np.ndarray) -> float:
    if min(len(a), len(b)) < 20:  # A class that a crop removes has shown in a wider one.
        return 0.0
    # No less than the variance of rounding to a nanosecond.
    variances = [max(x.var(ddof=1), 1 / 12) / len(x) for x in (a, b)]
    return abs(a.mean() - b.mean()) / math.sqrt(sum(variances))


def largest_t(
    kinds: np.ndarray, times: np.ndarray, random: np.random.Generator
) -> tuple[float, str]:
    """The largest |t| of any class and crop, and that class."""
    found, reference = [], times[kinds == 0]
    for index, kind in enumerate(KINDS[1:], 1):
        ours = times[kinds == index]
        # As many of each. Else rare interrupts would often miss the smaller class, and inflate t.
        theirs = random.permutation(reference)[: len(ours)]
        for top in np.percentile(np.concatenate([ours, theirs]), CROPS):
            found.append((welch(ours[ours <= top], theirs[theirs <= top]), kind))
    return max(found)


def op_trial(name: str, op: object, types: list, guarded: bool) -> Trial:
    places = tuple(range(len(types)))
    program = Program(tuple(types), (Instruction(op, places),), (len(types),))
    buffers = [np.ndarray(*type, allocate(type.nbytes)) for type in types]
    frame = Frame(plan(program, check(program), 0, guarded=places if guarded else ()), buffers)
    return Trial(frame.run, buffers, lambda *how: [filled(how[0], x, how[1], name) for x in types])


def shares_trial(rows: int) -> Trial:
    """What the enclave computes for one tile of a product that goes to two workers."""
    types = [TensorType(shape, FLOAT32) for shape in ((rows, 139), (139, 19))]
    buffers, out = [np.empty(*type) for type in types], np.empty((rows, 19), FLOAT32)
    call = np.errstate(all="ignore")(lambda: timing_requests.share(*buffers, 2, out))
    return Trial(call, buffers, lambda kind, random: [filled(kind, x, random) for x in types])


def trials(
    name: str, size: int, guarded: bool, cheapest: bool
) -> Iterator[tuple[str, Callable[[], Trial]]]:
    """Each case's description and maker. Its inputs have about `size` bytes, or with 0, few.

    An op comes in each of its forms in float32, or else in its first dtype. At the small size, the
    first form comes in every dtype too. With `cheapest`, it comes only in its least costly form
    that has an operand or a result of that size.
    """
    if name in timing_requests.TRIALS:
        rows = size // timing_requests.ROW_BYTES or 32
        yield f"{rows} rows", functools.partial(timing_requests.trial, name, rows, guarded)
        return
    if name == "shares":
        rows = size // (4 * 139) or 21
        yield f"{rows} rows", functools.partial(shares_trial, rows)
        return
    side = math.isqrt(size // 4)
    stacks = [((19,), 4, 1), ((2,), 20, 3), ((), 50, 3)]
    if size:
        stacks = [((side**2 // n**2,), n, 3) for n in (8, 48, side)]
    forms: dict[tuple, list] = {}
    for op, types, out in kernel_cases.calls(name, side or 8, side or 18, stacks):
        forms.setdefault((op, *[type.shape for type in types]), []).append((op, types, out))
    chosen = []
    for place, calls in enumerate(forms.values()):
        usual = [
            call for call in calls if call[1][-1].dtype == FLOAT32 or call[1][0].dtype == FLOAT32
        ]
        every = not size and (place == 0 or name in ("cast", "bitcast"))
        chosen += calls if every else (usual or calls)[:1]
    if cheapest:
        large = [c for c in chosen if max(type.nbytes for type in (*c[1], c[2])) > 0.9 * size]
        chosen = [min(large or chosen, key=lambda call: call[0].cost(call[2], *call[1]))]
    elif name == "scatter_add" and size:  # Many ids into a small table, as in a group-by.
        rows = max(size // 16, 1 << 16)
        types = [TensorType((11, 2), FLOAT64), TensorType((rows,), INT32)]
        chosen.append((chosen[0][0], [*types, TensorType((rows, 2), FLOAT64)], types[0]))
    for op, types, _ in chosen:
        attributes = [str(value) for value in vars(op).values()]
        text = ", ".join([*map(str, types), *attributes])
        yield text[:60], functools.partial(op_trial, name, op, types, guarded)


def level_2_bytes() -> int:
    path = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return int(path.read_text().strip().removesuffix("K")) << 10 if path.exists() else 2 << 20


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="ops or kinds of request; by default all")
    add("--from", dest="first", metavar="NAME", help="go on from this name")
    add("--unguarded", action="store_true", help="time the kernels of --allow-timing")
    add("--small", type=int, default=100_000, metavar="N", help="samples at small shapes, or 0")
    add("--large", type=int, default=2000, metavar="N", help="samples at large shapes, or 0")
    add("--bytes", type=int, help="of a large input; by default 9/8 of the L2 cache")
    add("--cheapest", action="store_true", help="time one form of each op, for very large inputs")
    add("--threads", type=int, default=1, help="more threads add noise; by default 1")
    add("--kernels", metavar="SET", help="an instruction set, such as avx2; by default the best")
    options = parser.parse_args()
    kinds = [name.split()[0] for name in NAMES]
    if unknown := {*options.names, options.first or kinds[0]} - set(kinds):
        parser.error(f"no op or request is named {min(unknown)}. Choose from {', '.join(kinds)}")
    if any(count and count < 1000 for count in (options.small, options.large)):
        parser.error("fewer than 1,000 samples leave too few for each class")
    if native.kernels() is None:
        parser.error("the constant-time kernels are in the C++ core, which is not built")
    targets = {target.__name__.split(".")[-1]: target for target in native.module().targets}
    if options.kernels not in (None, *targets):
        parser.error(f"this processor runs only these kernels: {', '.join(targets)}")
    native.module().targets = [targets.get(options.kernels, native.kernels())]
    names = NAMES[kinds.index(options.first or kinds[0]) :]
    options.names = [name for name in names if name.split()[0] in (options.names or kinds)]
    return options


def main() -> int:
    options, random, began = parse(), np.random.default_rng(), time.monotonic()
    sizes = [(0, options.small), (options.bytes or level_2_bytes() * 9 // 8, options.large)]
    keep_freed_memory()
    native.module().flush_denormals()
    threadpool_limits(options.threads)
    print(f"{machine()}, {native.kernels().__name__.split('.')[-1]}\n")
    print("| Op or request | Inputs | Samples | Median, µs | Largest t | Class | |")
    print("|---|---|--:|--:|--:|---|---|")
    found, flagged = [], set()
    for name in options.names:
        for size, count in sizes:
            cases = trials(name, size, not options.unguarded, options.cheapest) if count else ()
            for text, make in cases:
                kinds, times = sample(trial := make(), count, random)
                (t, kind), verdict = largest_t(kinds, times, random), ""
                found.append(t)
                if t >= LIMIT:  # A leak shows again in new samples, and chance does not.
                    again = largest_t(*sample(trial, count, random), random)
                    verdict = "FLAGGED; again {:.1f}, {}".format(*again)
                    flagged.add(name)
                median = np.median(times) / 1000
                cells = name, text, f"{count:,}", f"{median:,.1f}", f"{t:.1f}", kind, verdict
                print(f"| {' | '.join(cells)} |", flush=True)
    minutes = (time.monotonic() - began) / 60
    print(
        f"\n{len(found)} cases in {minutes:.1f} minutes. Largest |t|: {max(found, default=0):.1f}."
    )
    print(f"Flagged: {', '.join(sorted(flagged)) or 'none'}.")
    return bool(flagged)


if __name__ == "__main__":
    sys.exit(main())
