"""The tracer flags each kind of leak, says where it is, and changes no result."""

import ctypes
import os
import subprocess
import time

import numpy as np
import planning
import pytest
from leaks import canary_cases
from timing import programs, tracer

from glovebox.core.op import OPS
from glovebox.core.types import FLOAT32, INT32, TensorType

LEAKS = """
#include <immintrin.h>
int table[64];
volatile float sink;
extern "C" {
int nothing(int* x) { return x[0] * x[1] + table[3]; }
int branch(int* x) { if (x[0] > 1) sink = 0; return 0; }
int load(int* x) { return table[x[0]]; }
int store(int* x) { return table[x[0]] = 0; }
int call(int* x) { int (*const volatile f[])(int*) = {load, nothing}; return f[x[0] & 1](table); }
int dividend(int* x) { return x[0] / x[1]; }
int divisor(int* x) { return x[1] / x[0]; }
int length(int* x) {
    long n = x[0];
    int* to = table;
    asm volatile("rep stosb" : "+c"(n), "+D"(to) : "a"(0) : "memory");
    return 0;
}
int flags(int* x) { return sink = 1.0f / x[0], 0; }
#pragma GCC target("avx2")
int gather(int* x) { return _mm_i32gather_epi32(table, _mm_set1_epi32(x[0]), 4)[0]; }
int mask(int* x) { return _mm_maskstore_epi32(table, _mm_set1_epi32(x[0] - 2), __m128i{}), 0; }
}
"""
# Rows of up to 1,024 keys are sorted by a network, even if they are not guarded.
GRID, IDS = TensorType((3, 1100), FLOAT32), TensorType((5,), INT32)


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    library = tmp_path_factory.mktemp("leaks") / "leaks.so"
    command = os.environ.get("CXX", "c++"), "-xc++", "-O1", "-shared", "-fPIC", "-", "-o", library
    subprocess.run(command, input=LEAKS, text=True, check=True)

    def find(name):
        x, function = np.ones(2, np.int32), getattr(ctypes.CDLL(library), name)
        function.restype = None  # Else Python would make an integer of the result.
        variants = {"one": [np.int32([1, 7])], "six": [np.int32([6, 7])]}
        address = ctypes.c_void_p(x.ctypes.data)
        return tracer.differences([tracer.Job(name, lambda: function(address), [x], variants)])

    return find


@pytest.mark.parametrize(
    "name", ["branch", "load", "store", "call", "dividend", "divisor", "length", "gather", "mask"]
)
def test_a_planted_leak_is_named(findings, name):
    if name in ("gather", "mask") and "avx2" not in planning.TARGETS:
        pytest.skip("this processor has no AVX2")
    (found,) = findings(name)
    assert f"{name}: six differ from one" in found
    assert f"` in {name} (leaks.so+" in found
    assert "test_tracer.py" in found


def test_exception_flags_that_outlast_a_call_are_flagged(findings):
    assert "exception flags" in findings("flags")[0]


def test_reading_the_clock_is_not_flagged():
    def read():
        for _ in range(20_000):
            assert time.monotonic() >= start

    # So many that a second ends in one of them, where the clock's code takes another path.
    start, variants = time.monotonic(), {str(number): [] for number in range(64)}
    assert not tracer.differences([tracer.Job("clock", read, [], variants)])


def test_arithmetic_is_not_flagged(findings):
    assert not findings("nothing")


@pytest.mark.parametrize(
    ("op", "types"),
    [(OPS["argsort"](1), [GRID]), (OPS["gather"](), [GRID, IDS]), (OPS["sin"](), [GRID])],
    ids=["sort", "lookup", "sin"],
)
def test_an_unguarded_kernel_is_flagged(op, types):
    found = programs.differences([programs.case_of(op.name, op, *types)], guarded=())
    assert len(found) == len(planning.TARGETS)
    assert all("first at `" in text for text in found)


def test_traced_code_computes_the_same_bits():
    random = np.random.default_rng(0)
    case = next(case for case in canary_cases.fused() if case.name == "chain")
    (inputs,) = canary_cases.fillings(case, random, canary_cases.FILLS[:1])

    def compute():
        return [y.tobytes() for y in planning.run(case.program, inputs, guarded=True)]

    def compare(expected):
        assert compute() == expected

    expected = compute()
    assert not tracer.differences([tracer.Job("same", lambda: compare(expected), [], {"": []})])
    with pytest.raises(AssertionError, match="a traced call failed"):
        tracer.differences([tracer.Job("other", lambda: compare(expected[1:]), [], {"": []})])
