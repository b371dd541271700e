"""Gives the same unlabelled inputs to an enclave that works on a table, and to one that never has.

The test takes a sample. For every case with every kind of value, on every core, run
`PYTHONPATH=tests python -m leaks.canary_run SEEDS`.
"""

import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from described import declared, ids, numbers, write
from leaks import canary_cases
from planning import TARGETS
from support import Owner, Served

import glovebox as gb
from glovebox.core.lower import lower
from glovebox.core.op import OPS
from glovebox.core.program import check

# What a server runs before it starts, to have no C++ core or just one instruction set.
CORES = {
    **{name: f"from glovebox import _native as n; n.targets = [n.{name}]" for name in TARGETS},
    "none": "sys.modules['glovebox._native'] = None",
}
_ROWS = 4099
# In float32 elements: blocks for the allocator's small bins, and for its large ones.
_LITTER = np.geomspace(8, 30_000, 16).astype(int).tolist()


def serve(prelude):
    script = f"import sys\n{prelude}\nfrom glovebox.cli.main import main\nmain(['serve'])"
    return Served(command=("-c", script))


class Marker:
    """Leaves a table's cells wherever a program is about to work."""

    def __init__(self, box, table):
        self._box, self._cells = box, table["mark"]
        self._marked = functools.lru_cache(64)(self._marked)
        source = box.compute(self._repeated(_LITTER[-1]).astype("float32"))
        self._litter = lower(
            [*(source[1:size] for size in _LITTER), table["id"][1:], table["size"][1:]]
        )

    def _repeated(self, size):
        return gb.broadcast_to(self._cells, (size // _ROWS + 1, _ROWS)).reshape(-1)[:size]

    def _marked(self, type):
        values = self._repeated(type.size).reshape(type.shape).astype(type.dtype)
        return self._box._runtime.handles([values])[0]

    def work(self, case):
        """The case itself fills its kernels' scratch, and frees blocks of just its own sizes."""
        inputs = [*map(self._marked, case.types), *case.constants]
        results = self._keep(case.program, inputs), self._keep(*self._litter)
        del results  # Both are freed together, just before the next request.

    def _keep(self, program, inputs):
        types = check(program)
        return self._box._session.run(program, inputs, [types[out] for out in program.outputs])


def _marked_table(owner, box, server, random):
    """Times, ids and declared categories."""
    marks = random.uniform(1234, 1235, _ROWS)
    sealed = write(
        owner,
        mark=numbers(marks, temporal="datetime", range=(0, 2000), declared=True),
        id=ids(marks.astype(str)),
        size=declared(["small", "large"], random.choice(["small", "large"], _ROWS)),
    )
    return box.load(sealed, grant=owner.grant(sealed, server))


def _bits(box, case, inputs):
    results = box._session.run(case.program, inputs, [None] * len(case.program.outputs))
    return [result.tobytes() for result in results]


def differences(prelude, cases, owner, seed=0, fills=1):
    """Each case in which the two enclaves disagree. One that ends a server raises EnclaveError.

    A case gets `fills` of the kinds of value, which take turns.
    """
    kinds = itertools.cycle(canary_cases.FILLS)
    random = np.random.default_rng(seed)
    with (
        serve(prelude) as fresh_server,
        serve(prelude) as used_server,
        fresh_server.connect() as fresh,
        used_server.connect() as used,
    ):
        marker = Marker(used, _marked_table(owner, used, used_server, random))
        for case in cases:
            try:
                for inputs in canary_cases.fillings(case, random, itertools.islice(kinds, fills)):
                    marker.work(case)
                    if _bits(used, case, inputs) != _bits(fresh, case, inputs):
                        yield str(case)
                        break
            except gb.Error as error:
                error.add_note(f"in {case}")
                raise


if __name__ == "__main__":
    all_cases = [*canary_cases.of_ops(OPS), *canary_cases.fused(), *canary_cases.around_lapack()]
    failed = False
    for number, core in itertools.product(range(1, 1 + int(sys.argv[1])), CORES):
        with tempfile.TemporaryDirectory() as folder:
            found = list(differences(CORES[core], all_cases, Owner(Path(folder)), number, 3))
        print(f"seed {number}, core {core}: {len(found)} of {len(all_cases)} differ", *found)
        failed |= bool(found)
    sys.exit(failed)
