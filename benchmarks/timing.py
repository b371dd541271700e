"""Times several sides in turn, so that a noisy machine disturbs them alike."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

# A turn repeats a short call for this long, or it would mostly time the processor waking up.
TURN_SECONDS = 0.04


def in_turn(
    sides: dict[str, Callable[[], object]], rounds: int, pause: float = 0.2, warm: bool = False
) -> dict[str, float]:
    """Each side's median seconds. The first turn, which traces and compiles, is not counted.

    With `warm`, every turn begins with a call that is not counted either. A virtual machine may
    give up memory that was free for some seconds, and whichever side comes next pays to regain it.
    """
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds + 1):
        for name, run in sides.items():
            time.sleep(pause)  # The other side's threads spin for a while before they sleep.
            if warm and turn:
                run()
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                run()
                calls += 1
            times[name].append(elapsed / calls)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"
