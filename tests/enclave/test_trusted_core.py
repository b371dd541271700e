"""How much of our Python an owner has to trust: all that a working `glovebox serve` has loaded."""

import ast
import contextlib
import json
import signal
from pathlib import Path

import numpy as np
import pytest
from crew import Spy, error, keys, normal
from privately import Sums
from support import Owner, Served

import glovebox as gb
from glovebox.core.types import FLOAT32, TensorType
from glovebox.rows.source import Spool
from glovebox.training.checkpoint import Checkpoint, write_checkpoint
from glovebox.training.measurements import KeyedSum, PrivateCall
from glovebox.wire import requests as wire

# By the number of workers. Only an enclave that has some loads the code for shares.
LIMITS = {0: 9000, 2: 9200}
# `python -m glovebox serve` as shipped, which also lists our modules when it is sent a signal.
LISTING = """
import json, runpy, signal, sys

def list_modules(*_):
    files = {name: getattr(module, "__file__", "") for name, module in list(sys.modules.items())}
    ours = {name: file for name, file in files.items() if name.split(".")[0] == "glovebox"}
    print(json.dumps(ours | {"glovebox.__main__": files["__main__"]}), flush=True)

signal.signal(signal.SIGUSR1, list_modules)
runpy.run_module("glovebox", run_name="__main__", alter_sys=True)
"""
# Each is a module or a package under glovebox.
ABSENT = {
    "autodiff": "core.autodiff",
    "tracing": "core.function core.pending core.registry core.secret core.tree keras tensorflow",
    "the host's graph": "core.graph core.lower",
    "the host's functions": "api host linalg nn ops",
    "the host's engine": "client frame rows training wire.replies",
    "the owner's side of the formats": (
        "owner sealed.files sealed.ledger sealed.offsets sealed.owner_grant sealed.owner_key "
        "sealed.owner_result sealed.owner_table"
    ),
    "the kernels that stand in for the core": "primitives.numpy_kernels",
    "a pool of Python threads": "core.thread_pool",
    "the GPU": "linalg.gpu",
    "the worker": "worker",
    "the verifier": "attest.intel attest.snp attest.verify",
    "other commands": "cli.demo cli.grant cli.manifest cli.seal",
}


def make_every_request(box, server, owner, workers):
    x, session = normal(1024, 1024), box._session
    table = owner.lend({"x": x}, box, server, open=True, workers=keys(workers))
    assert error(box.decrypt(table["x"] @ x), x @ x) < 2e-3
    assert all(worker.seen() for worker in workers), "the product did not go to the workers"
    box.decrypt(gb.linalg.inv(table["x"][:40, :40]))

    small = owner.lend({"x": x[:8, :3]}, box, server, epsilon=1, delta=1e-5)
    run = Sums(box, [small["x"]], lambda row: [row], gb.Privacy(0.5, 5e-6, 1), 0.5, 4)
    assert np.isfinite(run.step()).all()
    with PrivateCall(box._runtime, gb.Privacy(0.5, 5e-6)) as call:
        assert call.measure([KeyedSum(small["x"])])[0].values.shape == (1, 3)
    assert small.budget.epsilon == 0

    (column,) = box._runtime.handles([small["x"]])
    write_checkpoint(session, {"x": column}, saved := owner.path())
    spool = Spool(session, [TensorType((3,), FLOAT32)], 8)
    spool.append([Checkpoint(session, saved).values["x"]])
    spool.finish()
    (fetched,) = spool.fetch([0], range(8))
    box.export({"x": box._runtime.stored(fetched)}, result := owner.path())
    np.testing.assert_array_equal(owner.open(result)["x"], x[:8, :3])
    job = owner.lend({"job": ["clerk"]}, box, server, open=True)["job"]
    assert box.decrypt(job == "clerk").all()
    session.call(wire.ReserveRequest(-1, 1000))
    session.call(wire.RoutesRequest(-2, [], None, define=[[], [], []]))


@pytest.fixture(scope="module", params=LIMITS, ids="{} workers".format)
def count(request):
    return request.param


@pytest.fixture(scope="module")
def loaded(count, tmp_path_factory):
    """The Python files of our modules, by name, once every kind of request has been served."""
    kinds, to_message = set(), wire.Request.to_message
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire.Request, "to_message", lambda r: kinds.add(r.kind) or to_message(r))
        folders = [tmp_path_factory.mktemp("worker") for _ in range(count)]
        workers = [stack.enter_context(Spy(folder)) for folder in folders]
        for worker in workers:
            worker.act("record")
        flags = [f"--worker={worker.address}" for worker in workers]
        server = stack.enter_context(Served("serve", *flags, command=("-c", LISTING)))
        box = stack.enter_context(server.connect())
        make_every_request(box, server, Owner(tmp_path_factory.mktemp("owner")), workers)
        assert kinds == set(wire.REQUESTS)
        server.process.send_signal(signal.SIGUSR1)
        files = json.loads(server.process.stdout.readline())
    return {name: Path(file) for name, file in files.items() if file.endswith(".py")}


def test_it_loads_fewer_lines_than_its_limit(loaded, count):
    lines = {name: len(path.read_text().splitlines()) for name, path in loaded.items()}
    assert {"glovebox.cli.serve", "glovebox.enclave.dp.sgd", "glovebox.sealed.table"} < set(lines)
    assert ("glovebox.enclave.shares" in lines) == bool(count)
    print(f"With {count} workers: {sum(lines.values()):,} lines in {len(lines)} modules.")
    assert sum(lines.values()) < LIMITS[count], lines


@pytest.mark.parametrize("names", ABSENT.values(), ids=ABSENT)
def test_it_loads_nothing_of(loaded, names):
    root = loaded["glovebox"].parent
    for name in names.split():
        path = root.joinpath(*name.split("."))
        assert path.is_dir() or path.with_suffix(".py").is_file(), f"{name} has moved"
        assert f"glovebox.{name}" not in loaded


def test_no_request_can_import_more_of_our_code(loaded):
    """Such code would escape the count. The command line and `at_start` run only at start-up."""
    at_start = {"glovebox.enclave.state": {"__init__"}}
    for name in (name for name in loaded if not name.startswith("glovebox.cli.")):
        nodes = ast.walk(ast.parse(loaded[name].read_text()))
        importing = {
            function.name
            for function in nodes
            if isinstance(function, ast.FunctionDef)
            for node in ast.walk(function)
            if isinstance(node, ast.Import | ast.ImportFrom) and "glovebox" in ast.unparse(node)
        }
        assert importing == at_start.get(name, set()), name
