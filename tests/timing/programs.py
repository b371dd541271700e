"""Turns the canary's programs, or any function of Secrets, into jobs for the tracer."""

import copyreg
import dataclasses
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import planning
from kernel_cases import KERNELS, linalg_kernels
from leaks import canary_cases
from leaks.canary_cases import _case as case_of
from timing import tracer
from timing_cases import CLASSES, filled

from glovebox.enclave import executor
from glovebox.enclave.executor import allocate
from glovebox.primitives.families import Elementwise

# Inputs of more elements than this get only a few classes of values, unless all are asked for.
_SMALL = np.inf if os.environ.get("GLOVEBOX_CLASSES") == "all" else 2000
_FEW = "ordinary", "spread", "wild"


@functools.lru_cache(1024)
def _values(kind, type, place, name):
    return filled(kind, type, np.random.default_rng(place), name)


def _is_small(case):
    return sum(type.size for type in case.types) <= _SMALL


def _job(case, guarded, kinds):
    places = range(len(case.types))
    guarded = places if guarded is True else guarded
    arrays = {kind: [_values(kind, case.types[i], i, case.name) for i in places] for kind in kinds}
    inputs = [x.copy() for x in arrays["ordinary"]]
    frame = executor.Frame(planning.plan(case.program, guarded=guarded), inputs + case.constants)
    varied = guarded or places
    variants = {kind: [arrays[kind][i] for i in varied] for kind in kinds}
    return tracer.Job(str(case), frame.run, [inputs[i] for i in varied], variants)


def differences(cases, guarded=True, targets=planning.TARGETS, threads=2, most=2):
    """The tracer's findings on each instruction set, at most `most` for each set and size.

    `guarded` is True, or lists the inputs that are guarded, and only those vary. If it is empty
    they all vary, under the fast kernels.
    """
    small, large, found = [], [], []
    for case in cases:
        (small if _is_small(case) else large).append(case)
    for target in targets:
        with (
            planning.machine(planning.TARGETS[target], threads),
            linalg_kernels(planning.TARGETS[target]),
            mock.patch.object(executor, "allocate", allocate),  # Fences cost page faults.
        ):
            for group, kinds in (small, CLASSES), (large, _FEW):
                if jobs := [_job(case, guarded, kinds) for case in group]:
                    jobs[0].call()  # What it imports must be loaded in this process too.
                    found += [f"[{target}] {text}" for text in tracer.differences(jobs, most)]
    return found


def check(function, *types, **options):
    """Fail unless a function of Secrets with these types is constant-time."""
    case = case_of(getattr(function, "name", "function"), function, *types)
    tracer.expect_none(differences([case], **options))


def _op(name, attributes):
    return KERNELS[name](*attributes)


@functools.cache
def _worker():
    """Tracing takes thousands of forks, which are slow in a process that has loaded TensorFlow."""
    for name, op in KERNELS.items():  # Many of these classes are made by a function.
        copyreg.pickle(op, lambda x, name=name: (_op, (name, dataclasses.astuple(x))))
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def check_cases(cases, one_by_one=False):
    """Fail unless they are constant-time. If `one_by_one`, also with any one input guarded."""
    cases = list(cases)
    found = _worker().submit(differences, cases).result()
    for place in range(3 * one_by_one):
        some = [x for x in cases if _is_small(x) and len(x.types) > max(place, 1)]
        more = _worker().submit(differences, some, [place]).result()
        found += [f"With input {place} guarded: {text}" for text in more]
    tracer.expect_none(found)


def check_op(name):
    # An op may choose its kernel by which of its inputs are guarded.
    check_cases(canary_cases.of_op(name), not issubclass(KERNELS[name], Elementwise))
