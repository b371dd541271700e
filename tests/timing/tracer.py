"""Checks that a call executes the same instructions and touches the same addresses on any data.

Each variant of the data runs in a child, and all the children are forked from one state. A child
runs the machine code that is loaded, whether Python's, NumPy's or the core's, from instrumented
copies that this process makes on demand (translate.py). That costs nanoseconds an instruction,
where a single step with the trap flag costs microseconds.
"""

import ctypes
import faulthandler
import functools
import gc
import mmap
import os
import platform
import signal
import struct
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

SUPPORTED = (sys.platform, platform.machine()) == ("linux", "x86_64")
_MAP_32BIT = 0x40
_CODE_BYTES = 1 << 28
_WINDOW = 1 << 21  # The events that one run logs, in search of the first difference.
_Word = ctypes.c_uint64


class Job(NamedTuple):
    """`call` reads the contiguous `buffers`. A variant has an array to copy into each of them."""

    name: str
    call: Callable[[], object]
    buffers: list[np.ndarray]
    variants: dict[str, list[np.ndarray]]


class _State(ctypes.Structure):
    _fields_ = (
        ("for_translated_code", _Word * 515),
        *((name, _Word) for name in ("ask", "answer", "first", "last", "log")),
        ("blocks", ctypes.c_uint32 * (1 << 19)),
    )


def differences(jobs, most=3):
    """A description of the first difference in each job that has one, for up to `most` of them."""
    found = []
    digests = _tracer().run(jobs, max(len(job.variants) for job in jobs))[0]
    for job, results in zip(jobs, digests.swapaxes(0, 1), strict=True):
        # A job that differs may leave the heap different for later ones, so each is run alone.
        if len(found) < most and (results != results[0]).any():
            found += _explain(job)
    return found


def expect_none(found):
    if found:
        pytest.fail("\n".join(found), pytrace=False)


def _explain(job):
    results, names = _tracer().run([job], len(job.variants))[0][:, 0], list(job.variants)
    differing = [name for name, x in zip(names, results, strict=True) if (x != results[0]).any()]
    if not differing:
        return []
    pair = job._replace(variants={name: job.variants[name] for name in (names[0], differing[0])})
    heading = f"{job.name}: {', '.join(differing)} differ from {names[0]}"
    for first in range(0, int(results[:, 1].max()), _WINDOW):
        logs = _shared((2, _WINDOW, 2))
        _tracer().run([pair], 2, first, logs)
        if len(places := np.flatnonzero((logs[0] != logs[1]).any(1))):
            (at, one), (_, other) = logs[:, places[0]].tolist()
            stack = _tracer().run([pair], 1, first + int(places[0]), logs[:, :0])[1]
            return [f"{heading}, first at {_describe(at)}: {one:#x} or {other:#x}\n{stack}"]
    # NumPy branches on those flags, whenever it next runs.
    return [f"{heading}, in the floating-point exception flags that they leave, or only at times"]


def _mappings():
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return [([int(x, 16) for x in row[0].split("-")], row[-1]) for row in rows]


def _describe(address):
    from timing.translate import decode

    spans = _mappings()
    file = next(name for (start, end), name in spans if start <= address < end)
    base = next(start for (start, _), name in spans if name == file)
    # An executable of ELF type 2 is not relocated.
    offset = address - base * (ctypes.string_at(base + 16, 1) != b"\2")
    lookup = subprocess.run(
        ["addr2line", "-fCe", file, hex(offset)], capture_output=True, text=True
    )
    function = lookup.stdout.partition("\n")[0]
    return f"`{decode(address)[0]}` in {function} ({Path(file).name}+{offset:#x})"


def _shared(shape):
    size = int(np.prod(shape))
    return np.frombuffer(mmap.mmap(-1, 8 * size), np.uint64).reshape(shape)


class _Tracer:
    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/tracer.so"
            flags = "-std=c++17", "-O2", "-shared", "-fPIC", "-mgeneral-regs-only"
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True
            )
            self._library = ctypes.PyDLL(library)
        # Translated code names the state by 32-bit addresses, as it has no register to spare.
        everything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        self._memory = mmap.mmap(-1, _CODE_BYTES, mmap.MAP_SHARED | _MAP_32BIT, everything)
        self._state = _State.from_buffer(self._memory)
        # The kernel's code for reading the clock branches on the time, so it is left out.
        self._clock = [range(*span) for span, name in _mappings() if name == "[vdso]"]
        self._pools = ThreadpoolController()
        self._start = ctypes.addressof(self._state)
        self._memory.seek(ctypes.sizeof(_State))

    def run(self, jobs, variants, first=0, logs=None):
        """Each variant's and job's digest and count of events, and where Python was at the end.

        `logs` gets each variant's events from `first` on, and the run ends when it is full.
        """
        state, results = self._state, _shared((variants, len(jobs), 2))
        state.log = 0 if logs is None else logs.ctypes.data
        state.first, state.last = first, first + (0 if logs is None else logs.shape[1])
        (questions, state.ask), (state.answer, answers) = os.pipe(), os.pipe()
        with tempfile.TemporaryFile("w+") as report, self._pools.limit(limits=1):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()
            if not child:
                os.close(answers)
                self._be_parent_of_variants(jobs, results, report)
            os.close(state.ask), os.close(state.answer)
            try:
                while question := os.read(questions, 8):
                    os.write(answers, self._translate(*struct.unpack("<Q", question)))
            finally:
                os.close(questions), os.close(answers)
                status = os.waitpid(child, 0)[1]
            report.seek(0)
            text = report.read()
        assert not status, f"a traced call failed, among {jobs[0].name} and the rest:\n{text}"
        frames = text.partition(__file__)[0].splitlines()[1:-1]
        return results, "\n".join(frames[:4])

    def _translate(self, address):
        from timing.translate import Block, call_untraced

        self._memory.seek(-self._memory.tell() % 16, os.SEEK_CUR)
        place = self._start + self._memory.tell()
        if any(address in span for span in self._clock):
            self._memory.write(call_untraced(address, self._start))
        else:
            self._memory.write(Block(address, self._start).bytes)
        return struct.pack("<I", place)

    def _be_parent_of_variants(self, jobs, results, report):
        status = 1
        try:
            sys.stderr = report
            faulthandler.enable(report, all_threads=False)
            faulthandler.register(signal.SIGUSR1, report, all_threads=False)
            gc.disable()
            table, kept = [], []
            for job in jobs:
                copies = []
                for buffer, *arrays in zip(job.buffers, *job.variants.values(), strict=True):
                    kept.append(stack := np.ascontiguousarray(np.stack(arrays)))
                    assert buffer.flags.c_contiguous
                    assert (stack.dtype, stack.shape[1:]) == (buffer.dtype, buffer.shape)
                    copies.append(
                        (buffer.ctypes.data, stack.ctypes.data, buffer.nbytes, len(stack))
                    )
                kept.append(copies := np.array(copies, np.uint64))
                table.append((id(job.call), copies.ctypes.data, len(copies)))
            table = np.array(table, np.uint64)
            arguments = self._start, table.ctypes.data, len(jobs), len(results), results.ctypes.data
            status = self._library.run_variants(*map(_Word, arguments))
        except BaseException:
            traceback.print_exc()
        finally:
            report.flush()
            os._exit(bool(status))


_tracer = functools.cache(_Tracer)
