"""The example of docs/adding-an-op.md works. It runs in other processes, so `cube` stays there."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

PAGE = (ROOT / "docs" / "adding-an-op.md").read_text()
OP, CASE, USE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
ROW, RESULT = re.findall(r"```cpp\n(.*?)```", PAGE, re.DOTALL)
DRIVER = """
#include <cstdio>
#include "steps/apply.h"
using namespace glovebox;

int main() {
    constexpr Size count = map::kGroup<std::uint32_t>;
    const float given[] = {1, 2};
    float found[2];
    map::Accumulator<std::uint32_t> x = {};
    const std::uint32_t unused[count] = {};
    __builtin_memcpy(x, given, sizeof given);
    for (const Translation& row : kTranslations)
        if (!__builtin_strcmp(row.op, "cube"))
            map::apply<std::uint32_t>(row.floats, x, unused, unused, count);
    __builtin_memcpy(found, x, sizeof found);
    std::printf("%g %g", found[0], found[1]);
}
"""


def appended(module, code):
    """Code that acts as if `code` stood at the end of a module, unless it is there already."""
    absent = f"""'"cube"' not in inspect.getsource({module})"""
    return f"import inspect, {module}\nif {absent}: exec({code!r}, vars({module}))\n"


@pytest.fixture
def python(tmp_path):
    """Runs Python with the op in place, as it is in every enclave that the process starts."""
    (tmp_path / "sitecustomize.py").write_text(appended("glovebox.primitives.elementwise", OP))
    paths = os.pathsep.join([str(tmp_path), str(ROOT / "tests")])

    def run(*arguments):
        settings = {"env": os.environ | {"PYTHONPATH": paths}, "cwd": ROOT}
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, **settings
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_it_differentiates(python):
    assert python("-c", f"{USE}print(y, slope)") == "[1. 8.] [ 3. 12.]\n"


def test_its_opcode_compiles_and_cubes(tmp_path):
    steps = shutil.copytree(ROOT / "native", tmp_path / "native") / "steps"
    for name, place, added in [
        ("opcodes.h", " kSquare, kSqrt,", " kCube,"),
        ("opcodes.h", "kTranslations[] = {\n", ROW),
        ("apply.h", "CASE(F, kSquare, a * a);\n", RESULT),
    ]:
        text = (steps / name).read_text()
        (steps / name).write_text(text if added in text else text.replace(place, place + added))
    flags = ["-std=c++17", "-DVECTOR_BYTES=16", "-DALWAYS_INLINE=inline", "-DLAMBDA_INLINE="]
    flags += ["-DUNROLL=", f"-I{steps.parent}", "-x", "c++", "-", "-o", tmp_path / "cube"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags], input=DRIVER, text=True, check=True)
    assert subprocess.check_output(tmp_path / "cube") == b"1 8"


def test_it_streams_and_trains_privately(python, tmp_path):
    python("tests/ops/use_cube.py", tmp_path / "owner")


def test_its_one_case_passes_the_tests_of_each_op(python):
    """Those that take a name. The others run all ops together, from the same registry."""
    files = ["ops/test_registry", "ops/test_row_rules", "private/test_batching"]
    files += ["private/test_row_independence"]
    options = [
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "cube",
        *[f"tests/{name}.py" for name in files],
    ]
    run = f"import pytest\nraise SystemExit(pytest.main({options!r}))"
    assert "8 passed" in python("-c", appended("op_cases", CASE) + run)
