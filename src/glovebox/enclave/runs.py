"""The requests that plan a program and run it. Everything that can refuse a run comes first."""

from glovebox.core import program as programs
from glovebox.core.types import TensorType, check_shape, require
from glovebox.enclave import policy
from glovebox.enclave.executor import Frame, LoopSpec
from glovebox.enclave.memory import probe
from glovebox.enclave.planner import Plan, plan
from glovebox.enclave.state import SessionState
from glovebox.enclave.store import Value
from glovebox.errors import EnclaveError
from glovebox.wire import codec
from glovebox.wire import requests as wire

# Roughly what the enclave keeps for each value of a program that it has planned.
_BYTES_PER_VALUE = 1024


def run(state: SessionState, request: wire.RunRequest) -> wire.RunReply:
    store, inputs = state.store, state.store.operands(request.inputs)
    given = [value.label for value in inputs]
    planned, loop, labels = _plan(state, request, given)
    types = _result_types(planned, loop, inputs)
    require(len(request.keep) == len(types), f"the program has {len(types)} outputs")
    returned = [index for index, id in enumerate(request.keep) if id is None]
    codec.check_size(0, sum(types[index].nbytes for index in returned), codec.CAPS)
    working = sum(planned.sizes) + planned.scratch
    # All at once, so that a refusal gives the whole need.
    store.pool.require(working + sum(type.nbytes for type in types))
    leases = [store.lease(type.nbytes) for type in types]
    store.borrow(working)
    if loop:  # Its stacked outputs are allocated apart. Any other output is one of the buffers.
        probe(working + sum(type.nbytes for type in types[loop.carried :]))

    policy.require_live(policy.join(given))
    policy.authorize([(labels[index], types[index].nbytes) for index in returned])
    carried = loop.carried if loop else 0
    offloaded = state.router.bind(planned, given, carried) if state.router else {}
    with policy.void_grants_on_error(policy.join(given)):
        frame = Frame(planned, [value.array for value in inputs], offloaded, store.stop)
        arrays = frame.run_loop(loop) if loop else frame.run()
    for id, array, label, lease in zip(request.keep, arrays, labels, leases, strict=True):
        if id is None:
            store.hold(lease)
        else:
            store.put(id, Value(array, label, lease))
    free, news = list(map(policy.is_free, labels)), state.router.warnings() if state.router else []
    return wire.RunReply([arrays[index] for index in returned], free, news)


def routes(state: SessionState, request: wire.RoutesRequest) -> wire.RoutesReply:
    given = [policy.PUBLIC if id is None else state.store.get(id).label for id in request.inputs]
    planned, loop, _ = _plan(state, request, given)
    carried = loop.carried if loop else 0
    return wire.RoutesReply(state.router.explain(planned, given, carried) if state.router else [])


def _plan(
    state: SessionState, request: wire.RunRequest | wire.RoutesRequest, given: list[policy.Label]
) -> tuple[Plan, LoopSpec | None, list[policy.Label]]:
    """A plan that suits inputs with the `given` labels, the loop, and the outputs' labels."""
    id, loop = request.program, LoopSpec(*request.loop) if request.loop else None
    require(not loop or (loop.steps > 0 and min(loop) >= 0), "malformed loop")
    carried, owned = (loop.carried, loop.carried + loop.scanned) if loop else (0, 0)
    planned = None
    if request.define is not None:
        program = programs.decode(request.define)
        types = programs.check(program)
        require(owned <= len(program.inputs), "the loop names more inputs than there are")
        lease = state.store.lease(_BYTES_PER_VALUE * len(types))
    elif id in state.plans and state.plans[id][0].owned == owned:
        planned, lease = state.plans[id]
        program, types = planned.program, planned.types
    else:
        raise EnclaveError(f"this connection has no program {id} for such a run")
    require(len(given) == len(program.inputs), f"the program takes {len(program.inputs)} inputs")
    labels = policy.propagate(program, given, carried)
    # From a loop's second step on, a carried input has the label of its output.
    both = [*enumerate(given), *enumerate(labels[:carried])]
    guarded = {index for index, label in both if label and policy.is_guarded(label)}
    if planned is None or planned.guarded != guarded:
        planned = plan(program, types, owned, state.router is not None, guarded)
        state.plans[id] = planned, lease
    return planned, loop, labels


def _result_types(planned: Plan, loop: LoopSpec | None, inputs: list[Value]) -> list[TensorType]:
    """Check the inputs against the program, and give the types of what the run returns."""
    expected = list(planned.program.inputs)
    results = [planned.types[output] for output in planned.program.outputs]
    if loop:
        carried, scanned = slice(loop.carried), slice(loop.carried, planned.owned)
        require(results[carried] == expected[carried], "carried state must keep its type")
        expected[scanned] = map(loop.stacked, expected[scanned])
        results[loop.carried :] = map(loop.stacked, results[loop.carried :])
        for type in results:
            check_shape(type.shape)
    for index, (value, type) in enumerate(zip(inputs, expected, strict=True)):
        if (value.array.shape, value.array.dtype) != type:
            require(False, f"input {index} must be {type}")
    return results
