"""The C++ kernels under ASan and UBSan, at each vector width.

The compiler splits a vector that the processor lacks, so this runs AVX-512's logic anywhere.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import ROOT

FLAGS = [
    "-std=c++17",
    "-O1",
    "-Wno-psabi",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
]


def test_the_kernels_pass_under_the_sanitizers(tmp_path):
    def build_and_run(width):
        program, source = tmp_path / f"test{width}", Path(__file__).with_name("kernels_test.cpp")
        macros = ["-DTARGET=baseline", '-DTARGET_NAME="test"', f"-DVECTOR_BYTES={width}"]
        macros += ["-DALWAYS_INLINE=inline", "-DLAMBDA_INLINE=", "-DUNROLL="]  # To compile fast.
        compiler = os.environ.get("CXX", "c++")
        subprocess.run(
            [compiler, *FLAGS, *macros, f"-I{ROOT}/native", source, "-o", program], check=True
        )
        return subprocess.run([program], capture_output=True, text=True)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(build_and_run, (64, 32, 16)):
            assert (result.returncode, result.stderr, result.stdout) == (
                0,
                "",
                "736 checks, 0 wrong\n",
            )
