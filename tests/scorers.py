"""Scorers made without a framework: honest ones, and those that a host has written by hand."""

import msgpack
import numpy as np
from whole_files import seal_arrays

from glovebox.host import runtime_of
from glovebox.owner.keyring import Keyring
from glovebox.sealed.files import read_header
from glovebox.sealed.owner_result import ResultReader
from glovebox.training.batches import Dataset
from glovebox.training.scorer import export_scorer
from glovebox.training.state import State
from glovebox.training.variables import ArrayVariable, VariableTape


def export(box, x, path, model=lambda x: x):
    """`model` takes a batch of `x`, and gives one Secret or a dict of them."""
    runtime, seed = runtime_of(box), ArrayVariable("seed", np.zeros(2, "i8"))
    data = Dataset(runtime, x)

    def forward(batch):
        y = model(data.pack(batch))
        return y if isinstance(y, dict) else {"score": y}, VariableTape.for_step(seed)

    export_scorer(State(runtime.session), data, forward, path)
    return path


def words(data):
    return np.frombuffer(data + bytes(-len(data) % 8), "<i8")


class Parts:
    """A scorer's `description`, `arrays` and `code`, to be changed and sealed again."""

    def __init__(self, path, *keys):
        with open(path, "rb") as stream:
            header = read_header(stream)
            self.tables = list(Keyring(keys).unlock(header).tables.values())
            reader = ResultReader(header, self.tables)
            reader.feed(stream.read())
        self.arrays, self.description = reader.finish(), msgpack.unpackb(header.description)
        size = self.description["program_size"]
        self.code = msgpack.unpackb(self.arrays["program"].tobytes()[:size])
        self.inputs, self.instructions, self.outputs = self.code["program"]

    def then(self, name, attributes, *others):
        """Apply one more op to the first output."""
        self.instructions.append([name, attributes, [self.outputs[0], *others]])
        self.outputs[0] = len(self.inputs) + len(self.instructions) - 1
        return self

    def seal(self, path, code=None):
        code = msgpack.packb(self.code) if code is None else code
        arrays = self.arrays | {"program": words(code)}
        description = msgpack.packb(self.description | {"program_size": len(code)})
        pieces = seal_arrays("result", arrays, self.tables, description=description)
        path.write_bytes(b"".join(pieces))
        return path
