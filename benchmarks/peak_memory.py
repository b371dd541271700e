"""The most memory that a process has had resident, as Linux counts it (VmHWM)."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import glovebox as gb


def megabytes(pid: int | str, field: str = "VmHWM") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    (kibibytes,) = [int(line.split()[1]) for line in lines if line.startswith(f"{field}:")]
    return kibibytes * 1024 / 1e6


def of_enclave(box: gb.Enclave) -> float:
    """An embedded enclave's peak since it started, in MB."""
    return megabytes(box._child.process.pid)


def of_new_process(work: Callable[[], object]) -> tuple[float, float]:
    """A new process's MB once it has imported the module of `work`, and its peak in doing it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, work).result()


def _measure(work: Callable[[], object]) -> tuple[float, float]:
    before = megabytes("self", "VmRSS")
    work()
    return before, megabytes("self")
