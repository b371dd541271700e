"""The requests of private runs and measurements. All that can refuse comes before the debit."""

import math
from collections.abc import Sequence

import numpy as np

from glovebox.core import program as programs
from glovebox.core.types import INT64, Array, TensorType, require
from glovebox.enclave import policy
from glovebox.enclave.dp import sgd
from glovebox.enclave.dp.measurement import BYTES_PER_VALUE, Measurement, PaidCall
from glovebox.enclave.dp.mechanism import DPParams, Mechanism
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.memory import Lease, Reservation, probe
from glovebox.enclave.state import SessionState
from glovebox.enclave.store import OVERHEAD, Value
from glovebox.errors import PolicyError
from glovebox.wire import codec
from glovebox.wire import requests as wire

_MAX_STEPS, _MAX_MICROBATCH = 10**9, 1 << 17


def private(state: SessionState, request: wire.PrivateRequest) -> wire.PrivateReply:
    """Check and plan a run, reserve all the memory that it will need, and debit all of it."""
    _check_privacy(request.epsilon, request.delta)
    _check_sizes(request.clip_norm, request.spare)
    require(1e-12 <= request.rate <= 1, "the sampling rate must lie between 1e-12 and 1")
    require(0 < request.steps <= _MAX_STEPS, f"a private run has 1 to {_MAX_STEPS:,} steps")
    store, columns = state.store, list(map(state.store.get, request.columns))
    _check_columns(columns)
    rows = _rows(request.rows, len(columns[0].array))
    epsilon, delta = policy.affordable(columns[0].label, request.epsilon, request.delta)
    params = DPParams(epsilon, delta, request.clip_norm, request.rate, request.steps)

    program = programs.decode(request.define)
    example = sgd.check_program(program, request.states, request.gradients, len(columns))
    _check_one_row(example, columns)
    _check_public("state", store.operands(request.state), program.inputs[: request.states])
    constants = store.operands(request.constants)
    _check_public("constants", constants, program.inputs[example.row.stop :])
    sent = sum(x.array.nbytes for x in constants if x.lease is None) + rows.nbytes
    lease = store.lease(sent + BYTES_PER_VALUE * len(example.types))
    mechanism = Mechanism(example, params, rows, columns, [x.array for x in constants], store)
    run, noise = sgd.SGDRun(mechanism, request.states, store), mechanism.calibrate()
    spare = Reservation(store.pool, request.spare)
    run.held += [lease, spare, *(x.lease for x in (*columns, *constants))]
    probe(mechanism.scratch + run.update.bytes)

    mechanism.pay()
    store.put_stream(request.id, run)
    return wire.PrivateReply(noise)


def private_steps(state: SessionState, request: wire.PrivateStepsRequest) -> wire.ValuesReply:
    run = state.store.get_stream(request.id, sgd.SGDRun)
    run.mechanism.require_steps(request.steps)
    _check_public("state", old := state.store.operands(request.state), run.state_types)
    require(len(request.keep) == len(run.results), f"the run has {len(run.results)} results")
    leases = [Lease(run.pool, type.nbytes + OVERHEAD) for type in run.results]
    probe(run.mechanism.scratch + run.update.bytes)
    run.mechanism.spend(request.steps)
    with policy.void_grants_on_error(run.label):
        new, metrics = run.advance([value.array for value in old])
    labels = [policy.PUBLIC] * len(new) + [run.label] * len(metrics)
    for id, array, label, lease in zip(request.keep, new + metrics, labels, leases, strict=True):
        state.store.put(id, Value(array, label, lease))
    return wire.ValuesReply(list(map(policy.is_free, labels)))


def measure(state: SessionState, request: wire.MeasureRequest) -> wire.EmptyReply:
    """Check and plan a measurement, and take its memory. A call's first then debits the call."""
    store, program = state.store, programs.decode(request.define)
    _check_sizes(request.norm, request.spare)
    require(1e-12 <= request.share <= 1, "a share must lie between 1e-12 and 1")
    require(0 < request.rows <= _MAX_MICROBATCH, f"a microbatch has 1 to {_MAX_MICROBATCH:,} rows")
    if request.privacy:
        _check_privacy(*request.privacy)
        require(len(label := store.label(request.table)) == 1, "a call is about one sealed table")
        call = PaidCall(label, *request.privacy, store)
    else:
        call = store.get_stream(request.id, PaidCall)
    call.measurement = None
    plan = call.plan(program, request.columns, request.rows, request.norm)
    call.allow(request.share, size := plan.sum.clipped.total.size, spend=False)
    codec.check_size(0, 8 * size, codec.CAPS)
    constants = store.operands(request.constants)
    _check_public("constants", constants, program.inputs[plan.example.row.stop :])
    lease = store.lease(sum(x.array.nbytes for x in constants if x.lease is None))
    measurement = Measurement(plan, request.share, [x.array for x in constants], store)
    spare = Reservation(store.pool, request.spare)
    measurement.held += [lease, spare, *(x.lease for x in constants)]

    if request.privacy:
        policy.authorize_private(call.label, *call.privacy, debit=True)
    call.measurement = measurement
    store.put_stream(request.id, call)
    return wire.EmptyReply()


def measure_rows(state: SessionState, request: wire.MeasureRowsRequest) -> wire.MeasureReply:
    call = state.store.get_stream(request.id, PaidCall)
    measurement, call.measurement = call.measurement, None  # A refusal or a stop ends it.
    if measurement is None:
        raise PolicyError("this call has no measurement under way")
    columns = state.store.operands(request.columns)
    _check_one_row(measurement.plan.example, columns)
    measurement.take(rows := _stored_rows(columns, call.label))
    probe(measurement.scratch)
    with policy.void_grants_on_error(call.label):
        measurement.add(rows, [column.array for column in columns], call.numbers)
        if request.last:
            state.store.hold(measurement)
            return wire.MeasureReply(*call.release(measurement))
    call.measurement = measurement
    return wire.MeasureReply(np.empty(0), 0.0)


def _check_privacy(epsilon: float, delta: float) -> None:
    require(0 < epsilon < math.inf, "epsilon must be a positive number")
    require(1e-15 <= delta < 1, "delta must lie between 1e-15 and 1")


def _check_sizes(norm: float, spare: int) -> None:
    require(1e-12 <= norm <= 1e12, "clip_norm must lie between 1e-12 and 1e12")
    require(spare >= 0, "the spare bytes cannot be negative")


def _check_one_row(example: PerExampleProgram, columns: Sequence[Value]) -> None:
    one_row = [TensorType((1, *x.array.shape[1:]), x.array.dtype) for x in columns]
    if [example.types[value] for value in example.row[1:]] != one_row:
        raise PolicyError("send a program for one row: give each column a first axis of size 1")


def _stored_rows(columns: Sequence[Value], label: policy.Label) -> range:
    """The stored rows that the labelled columns all are. The others have an entry for each."""
    origins = {(x.label, x.first_row) for x in columns if x.label}
    own, first = origins.pop() if len(origins) == 1 else (None, None)
    lengths = {x.array.shape[:1] for x in columns}
    if own != label or first is None or len(lengths) > 1:
        raise PolicyError("a measurement reads the same rows of its table's columns, as sealed")
    return range(first, first + lengths.pop()[0])


def _check_columns(columns: Sequence[Value]) -> None:
    require(columns, "a private run needs a column of a sealed table")
    if not all(column.is_column for column in columns):
        raise PolicyError("a private run reads columns as they were sealed: others may mix rows")
    if len({column.label for column in columns}) > 1:
        raise PolicyError("a private run reads one table under one grant")


def _rows(rows: Array | None, stored: int) -> Array:
    """The indices of the table's rows to train on. The host chooses them, so they are public."""
    if rows is None:
        return np.arange(stored)
    require(rows.dtype == INT64 and rows.ndim == 1 and len(rows), "malformed rows")
    require(rows.min() >= 0 and rows.max() < stored, "the table has no such row")
    if not np.diff(np.sort(rows)).all():
        raise PolicyError(
            "one row is copied into others, so it would count more than once. Take each row at "
            "most once. To favour rare rows, give the others a class_weight below 1"
        )
    return rows


def _check_public(name: str, values: Sequence[Value], types: Sequence[TensorType]) -> None:
    found = [(value.array.shape, value.array.dtype) for value in values]
    require(found == list(types), f"the {name} must fit the program")
    if any(value.label for value in values):
        raise PolicyError(
            "a private run starts from public values, but some of these weights, optimizer states, "
            "hyperparameters or statistics depend on a sealed table. Start from a model trained on "
            'it only with privacy=, and give table.features public `ranges`, as in ranges="schema"'
        )
