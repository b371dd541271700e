"""The C++ kernels under ASan and UBSan, with denormals flushed as the server has them.

Each vector width is built for its own instruction set if this processor has that. Otherwise the
compiler splits the vectors, so AVX-512's logic runs anywhere.
"""

import functools
import os
import subprocess
from pathlib import Path
from unittest import mock

import kernel_cases
import numpy as np
import planning
import pytest
from kernel_cases import linalg_kernels
from leaks import canary_cases
from support import ROOT

from glovebox import _native
from glovebox.core.op import OPS
from glovebox.core.program import Instruction, Program
from glovebox.core.types import FLOAT32, TensorType
from glovebox.enclave.planner.tasks import Kind
from glovebox.primitives.families import Broadcasting
from glovebox.primitives.squares import Squares

FLAGS = [
    *("-std=c++17", "-Og", "-Wno-psabi", "-pthread", f"-I{ROOT}/native"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    *("-DTARGET=baseline", '-DTARGET_NAME="test"'),
    *("-DALWAYS_INLINE=inline", "-DLAMBDA_INLINE=", "-DUNROLL="),  # To compile fast.
]
# As in CMakeLists.txt.
TARGETS = {
    "baseline": (16, []),
    "avx2": (32, ["-mavx2", "-mfma"]),
    "avx512": (64, ["-mavx512f", "-mavx512dq", "-mfma"]),
}
each_target = pytest.mark.parametrize("target", TARGETS)


def run_driver(name, target, folder, text=""):
    width, instructions = TARGETS[target]
    flags = [
        *FLAGS,
        f"-DVECTOR_BYTES={width}",
        *(instructions if target in planning.TARGETS else []),
    ]
    source, program = Path(__file__).with_name(f"{name}_test.cpp"), folder / name
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    result = subprocess.run([program], input=text, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


@functools.cache
def planned_steps():
    """The arguments of each step that the planner makes for the canary's programs."""
    cases = [*canary_cases.of_ops(OPS, np.random.default_rng(0)), *canary_cases.fused()]
    programs = [case.program for case in cases]
    for grid in canary_cases.GRIDS:  # Only private runs use this op.
        programs.append(
            Program((TensorType(grid, FLOAT32),), (Instruction(Squares(), (0,)),), (1,))
        )
    for name in (name for name, op in OPS.items() if issubclass(op, Broadcasting)):
        for op, types, _ in kernel_cases.calls(name, *canary_cases.GRIDS[0], []):  # In every dtype.
            step = Instruction(op, tuple(range(len(types))))
            programs.append(Program(tuple(types), (step,), (len(types),)))
    core = mock.Mock()
    core.routine().stages = core.workspace.return_value = 0
    core.tree_histogram_bytes.return_value = core.tree_leaves_bytes.return_value = 0
    with planning.machine(core), linalg_kernels(core):  # Else linalg would remember this core.
        for program in programs:
            planning.plan(program)
            planning.plan(program, guarded=True)
    return [call.args for call in core.routine().add.call_args_list]


def as_text(kind, width, reads, writes, code, results):
    numbers = [int(kind), width, len(reads), len(writes)]
    for buffer, itemsize, offset, *walks in reads + writes:
        numbers += [buffer, itemsize, offset]
        for walk in walks:
            numbers += [len(walk), *(number for axis in walk for number in axis)]
    numbers += [len(code) // 5, *code, len(results), *results]
    return " ".join(map(str, numbers))


@each_target
@pytest.mark.parametrize(("driver", "checks"), [("linalg", 2177), ("guarded_linalg", 2185)])
def test_linear_algebra(driver, checks, target, tmp_path):
    assert run_driver(driver, target, tmp_path) == f"{checks} checks, 0 wrong\n"


@each_target
def test_the_passes_of_sharing(target, tmp_path):
    assert run_driver("shares", target, tmp_path) == "2320 checks, 0 wrong\n"


@each_target
def test_sorts_lookups_and_reductions(target, tmp_path):
    assert run_driver("oblivious", target, tmp_path) == "373 checks, 0 wrong\n"


@each_target
def test_histograms_and_leaves_of_trees(target, tmp_path):
    assert run_driver("trees", target, tmp_path) == "43 checks, 0 wrong\n"


@each_target
def test_the_steps_of_planned_programs(target, tmp_path):
    lines = list(dict.fromkeys(as_text(*step) for step in planned_steps()))
    found = run_driver("steps", target, tmp_path, "\n".join(lines))
    assert found == f"{3 * len(lines) + 21} checks, 0 wrong\n"


def test_those_programs_reach_every_kind_of_step_and_every_opcode():
    assert {kind for kind, *_ in planned_steps()} == set(Kind)
    assert {op for *_, code, _ in planned_steps() for op in code[::5]} == set(
        range(_native.OPCODES)
    )
