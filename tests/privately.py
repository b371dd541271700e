"""Private runs without Keras, as any host could ask for them."""

import numpy as np

import glovebox as gb
from glovebox.core.secret import placeholder
from glovebox.enclave.dp import clipping, sgd
from glovebox.enclave.dp.programs import ClippedSum
from glovebox.rows.one_row import OneRow
from glovebox.training.private import PrivateRun

# An enclave with a part taken out, for the tests that must see what that part hides.
_BUILDS = {
    "noise": "noise.NoiseSource.add_noise = lambda self, sums, deviation: sums",
    "clipping": "clipping.minimum = lambda scales, most: (scales > 0).astype(scales.dtype)",
    "persons": "persons.numbers_of = lambda store, label: None",
    "half its noise": "add = noise.NoiseSource.add_noise\n"
    "noise.NoiseSource.add_noise = lambda self, sums, deviation: add(self, sums, deviation / 2)",
}


def without(part):
    """The command of such a build, for `Served`."""
    lines = [
        "import sys",
        "from glovebox.enclave.dp import clipping, noise, persons",
        _BUILDS[part],
    ]
    lines += ["from glovebox.cli.main import main", "main(['serve', *sys.argv[1:]])"]
    return "-c", "\n".join(lines)


def forms_of(request, monkeypatch):
    """How the enclave finds each norm for this request: by Product, Lookup or Whole gradient."""
    found, form = [], clipping._form
    monkeypatch.setattr(clipping, "_form", lambda *args: found.append(form(*args)) or found[-1])
    codec, programs = gb.wire.codec, gb.core.program
    sent = codec.decode(codec.encode({"define": request["define"]})[1], codec.CAPS)[0]
    program = programs.decode(sent["define"])
    counts = request["states"], request["gradients"], len(request["columns"])
    example = sgd.check_program(program, *counts)
    ClippedSum(example, example.row[1:], 5, 1.0, True)
    return "".join(type(form).__name__[1].replace("O", "P") for form in found)


class Sums:
    """A run whose state is the last noisy mean of `gradients(*columns of one row)`."""

    def __init__(self, box, secrets, gradients, privacy, rate=1.0, steps=1):
        row, self._box = OneRow(box._runtime, secrets), box
        found = gradients(*row.values)
        means = [placeholder(g._node.type) for g in found]
        states = [(placeholder(g._node.type), mean) for g, mean in zip(found, means, strict=True)]
        self.state = box._session.upload([np.zeros(g.shape, g.dtype) for g in found])
        pairs, count = list(zip(means, found, strict=True)), gb.sum(row.inputs[0] >= 0)
        self.run = PrivateRun(
            box._session, row, states, pairs, [count], self.state, privacy, rate, steps
        )
        self._expected = rate * row.rows

    def step(self):
        """The noisy sums."""
        self.state, (self.count,) = self.run.advance(1, self.state)
        return [mean * self._expected for mean in self._box._session.download(self.state)]
