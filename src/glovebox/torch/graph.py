"""One enclave's storages, and when their lazy graph is cut: that is, computed and let go of.

A cut computes the storages that are still alive, so nothing is computed twice and no dead value
is kept. Cuts follow `backward`, an optimizer's step and any read of a value. A loop with none of
those is cut where it comes round, so that its programs repeat.
"""

import weakref
from collections.abc import Callable

import torch

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.core.types import Array, TensorType, require
from glovebox.errors import EnclaveError
from glovebox.torch import internals
from glovebox.torch.dtypes import stored_dtype
from glovebox.torch.geometry import Geometry
from glovebox.torch.provenance import DataOrigin
from glovebox.torch.recording import current
from glovebox.torch.running import ProgramRunner, in_parts
from glovebox.torch.values import Form, LazyValue, expand
from glovebox.training.encodings import TrainedOn

# The ops after which a loop is cut: without gradients, with them, and even if it never comes round.
_EVALUATION_OPS, _TRAINING_OPS, _MOST_OPS = 128, 8192, 32768
# The bytes of new inputs that a graph may keep alive.
_PINNED_BYTES = 64 << 20
_UNTRAINED = frozenset[TrainedOn]()


class LazyGraph:
    def __init__(self, runtime: Runtime, device: torch.device) -> None:
        self.runtime, self.device = runtime, device
        self.runner = ProgramRunner(runtime)
        # The storages that were made or written since the last cut.
        self.changed: list[weakref.ref[SecretStorage]] = []
        self._recorded = self._pinned = 0
        # Each op with the first stored value that it read, and the first pair to recur.
        self._reads: set[tuple[object, LazyValue]] = set()
        self._loop_start: tuple[object, LazyValue] | None = None

    def require_open(self) -> None:
        if self.runtime.closed:
            raise EnclaveError(
                f"the enclave behind the device {self.device} has been closed, and its tensors "
                "are gone. Keep a model with gb.torch.save or model.cpu() before that"
            )

    def before_op(self, op: object, inputs: list[LazyValue]) -> None:
        """Count an op that is about to be recorded, and cut if a loop starts again with it."""
        self._recorded += 1
        for value in inputs:
            if value.handle is None:
                continue
            if (read := (op, value)) not in self._reads:
                self._reads.add(read)
            elif self._loop_start is None or read == self._loop_start:
                self._loop_start = read
                if self._recorded > _EVALUATION_OPS and self._is_long():
                    self.cut()
                    self._reads.add(read)
            break
        if self._recorded > _MOST_OPS:
            self.cut()

    def _is_long(self) -> bool:
        training = torch.is_grad_enabled() or internals.backward_node()
        return not training or self._recorded > _TRAINING_OPS

    def before_input(self, size: int) -> None:
        """Count a new value of so many bytes, which the graph may outlive."""
        if self._recorded and self._pinned > _PINNED_BYTES:
            self.cut()
        self._pinned += size if self._recorded else 0

    def upload(self, array: Array) -> LazyValue:
        """Sends it now. The host keeps no copy."""
        self.require_open()
        self.before_input(array.nbytes)
        value = LazyValue(None, 0, Form(), TensorType(array.shape, array.dtype))
        (value.handle,) = self.runtime.session.upload([array])
        return value

    def cut(self) -> None:
        """Compute all live storages. Does nothing during a recording."""
        if current.recorder is not None:
            return
        self.require_open()
        with self.runtime.session.lock:
            self._cut()

    def _cut(self) -> None:
        self._recorded, self._pinned, self._loop_start = 0, 0, None
        self._reads.clear()
        count = len(self.changed)
        alive = dict.fromkeys([storage for ref in self.changed if (storage := ref()) is not None])
        due = [storage for storage in alive if self._is_due(storage)]
        overwritten = {storage.value for storage in due if storage.overwritten}
        parts = in_parts([storage.value for storage in due], overwritten)
        while parts:
            self.runner.compute(parts.pop(0))
        for storage in due:
            storage.overwritten = storage.streamed = False
        del self.changed[:count]

    def _is_due(self, storage: "SecretStorage") -> bool:
        value = storage.value
        if storage.pending is not None or value.handle is not None:
            return False
        # Many rows of a streamed table stay an expression, which is computed a part at a time.
        large = value.type.nbytes > self.runtime.session.sizes.chunk
        return not (large and storage.streamed and not storage.overwritten)


class SecretStorage:
    """The memory that a tensor shares with its views. `geometry` is dense, and is its value's.

    If `pending` is set, it is called before the storage is used. It must clear itself, and give
    the storage a value. For `source` and `learnt`, see `provenance`.
    """

    __slots__ = (
        *("__weakref__", "geometry", "graph", "learnt", "overwritten", "pending", "source"),
        *("streamed", "value"),
    )

    def __init__(
        self,
        graph: LazyGraph,
        geometry: Geometry,
        value: LazyValue | None = None,
        pending: Callable[["SecretStorage"], None] | None = None,
        source: DataOrigin | None = None,
    ) -> None:
        self.graph, self.geometry, self.pending = graph, geometry, pending
        self.value: LazyValue = value  # type: ignore[assignment]
        self.overwritten = self.streamed = False
        self.source, self.learnt = source, _UNTRAINED
        if value is not None and value.handle is None:
            graph.changed.append(weakref.ref(self))
        if current.recorder is not None:
            current.recorder.made(self)

    @property
    def type(self) -> TensorType:
        return TensorType(self.geometry.shape, stored_dtype(self.geometry.dtype))

    def fill(self) -> None:
        if self.pending is not None:
            self.pending(self)

    def prepare(self) -> None:
        """To be called before `value` is read or set."""
        self.fill()
        if current.recorder is not None:
            current.recorder.touch(self)

    @property
    def secret(self) -> Secret:
        self.prepare()
        return expand(self.value, self.graph.runner.stored)

    @secret.setter
    def secret(self, secret: Secret) -> None:
        require(type_of(secret) == self.type, f"{type_of(secret)} cannot replace {self.type}")
        self.prepare()
        self.replace(LazyValue.of(secret))

    def replace(self, value: LazyValue) -> None:
        self.overwritten = self.value is not None and value.handle is None
        self.value = value
        self.streamed = value.kept is not None and node_of(value.kept).streamed
        if value.handle is None:
            self.graph.changed.append(weakref.ref(self))


# By the index of their device.
GRAPHS: list[LazyGraph] = []


def graph_of(device: torch.device | str) -> LazyGraph:
    device = torch.device(device)
    if device.type != internals.DEVICE_TYPE or (device.index or 0) >= len(GRAPHS):
        raise EnclaveError(f"{device} is no enclave's device; get one with gb.torch.device(box)")
    return GRAPHS[device.index or 0]
