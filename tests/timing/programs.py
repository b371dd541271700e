"""Turns the canary's programs, or any function of Secrets, into jobs for the tracer."""

import functools

import numpy as np
import planning
from kernel_cases import linalg_kernels
from leaks.canary_cases import _case as case_of
from timing_cases import CLASSES, filled

from glovebox.enclave import executor
from timing import tracer


@functools.lru_cache(256)
def _variants(type, place, name):
    random = np.random.default_rng(place)
    return {kind: filled(kind, type, random, name) for kind in CLASSES}


def job_of(case, guarded=True):
    """Call it within `planning.machine`. Inputs that are not `guarded` keep one value."""
    guarded = range(len(case.types)) if guarded is True else guarded
    arrays = [_variants(type, place, case.name) for place, type in enumerate(case.types)]
    inputs = [x["ordinary"].copy() for x in arrays]
    frame = executor.Frame(planning.plan(case.program, guarded=guarded), inputs + case.constants)
    varied = guarded or range(len(inputs))
    variants = {kind: [arrays[place][kind] for place in varied] for kind in CLASSES}
    return tracer.Job(str(case), frame.run, [inputs[place] for place in varied], variants)


def differences(cases, guarded=True, targets=planning.TARGETS, threads=2, most=3):
    """The tracer's findings on each instruction set. With `guarded` empty, on the fast kernels."""
    cases, found = list(cases), []
    for target in targets:
        kernels = planning.TARGETS[target]
        with planning.machine(kernels, threads), linalg_kernels(kernels):
            jobs = [job_of(case, guarded) for case in cases]
            jobs[0].call()  # Whatever it imports must be loaded in the translator's process too.
            found += [f"[{target}] {text}" for text in tracer.differences(jobs, most)]
    return found


def check(function, *types, **options):
    """Fail unless a function of Secrets with these types is constant-time."""
    found = differences([case_of(getattr(function, "name", "function"), function, *types)], **options)
    assert not found, "\n".join(found)
