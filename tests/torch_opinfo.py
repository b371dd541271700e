"""Runs samples of an op on an enclave and on the CPU, and compares values and gradients."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
from scipy import stats
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import glovebox as gb
from glovebox.torch import dispatch, internals, reading
from glovebox.torch.rules.registry import COMPOSITES, RULES

# Relative to each value, and a tenth as much relative to the tensor's largest, or to 1.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}
SEEDED = torch.Tag.nondeterministic_seeded
READS_VALUES = "PyTorch's code for it reads a value"
FAILS_ON_CPU = "PyTorch itself raises"


class Sample(NamedTuple):
    function: Callable
    args: tuple
    kwargs: dict

    def __str__(self):
        def describe(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        leaves, structure = tree_flatten((self.args, self.kwargs))
        return str(tree_unflatten(list(map(describe, leaves)), structure))


@dataclass
class Findings:
    matched: int = 0
    wrong: list = field(default_factory=list)
    # How many samples of each name were not compared, or would not run under a grant, by reason.
    refused: dict = field(default_factory=lambda: defaultdict(Counter))
    # The overloads that were dispatched for a sample that matched.
    reached: set = field(default_factory=set)


class Trail(dict):
    """Stands in for the table of handlers, and notes what one sample does."""

    def restart(self):
        self.ops, self.has_read = set(), False

    def get(self, op):
        self.ops.add(op)
        return super().get(op)


@contextmanager
def watched():
    trail, read = Trail(dispatch._handlers), reading._arrays

    def noting(op):
        return lambda *args, **kwargs: trail.ops.add(op) or COMPOSITES[op](*args, **kwargs)

    def noting_read(tensors):
        trail.has_read = True
        return read(tensors)

    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(dispatch, "_handlers", trail),
        mock.patch.object(reading, "_arrays", noting_read),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        for op in COMPOSITES:
            library.impl(op, noting(op), internals.BEFORE_AUTOGRAD, allow_override=True)
        trail.restart()
        yield trail


def with_rule(op):
    """The overload whose rule computes `op`. That of `add_` is `add`."""
    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        return op
    return op if op in RULES or op in COMPOSITES else dispatch._functional(op, name.rstrip("_"))


def is_random(op):
    rule = RULES.get(with_rule(op))
    return rule and (rule.random or (rule.on_tensors and SEEDED in op.tags))


def storage_of(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def copies(samples, device):
    """Each sample's tensors on `device`, with their strides. Each dtype is sent in one piece."""
    by_dtype, found = defaultdict(dict), {}
    for sample in samples:
        for x in filter(is_dense, tree_leaves((sample.args, sample.kwargs))):
            by_dtype[x.dtype][id(sample), id(x)] = x
    for tensors in by_dtype.values():
        storages = list(map(storage_of, tensors.values()))
        try:
            parts = torch.cat(storages).to(device).split(list(map(len, storages)))
        except gb.UnsupportedError:
            continue  # Each of its samples meets the refusal again.
        for (key, x), part in zip(tensors.items(), parts, strict=True):
            view = part.clone().as_strided(x.shape, x.stride(), x.storage_offset())
            found[key] = view.detach().requires_grad_(x.requires_grad)
    return found


def run(sample, device, tensors):
    """The outputs, and then the gradients for cotangents that depend only on the shapes."""

    def place(x):
        if isinstance(x, torch.Tensor):
            return tensors[id(sample), id(x)] if (id(sample), id(x)) in tensors else x.to(device)
        return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

    leaves, structure = tree_flatten((sample.args, sample.kwargs))
    leaves = list(map(place, leaves))
    args, kwargs = tree_unflatten(leaves, structure)
    outputs = tree_leaves(sample.function(*args, **kwargs))
    if any(x is NotImplemented for x in outputs):
        raise TypeError("an operator does not take these operands")
    sources, ends = (
        [x for x in found if isinstance(x, torch.Tensor) and x.requires_grad]
        for found in (leaves, outputs)
    )
    if not sources or not ends:
        return outputs
    weights = [(torch.arange(y.numel()) * 2.4).cos().add(0.3).reshape(y.shape) for y in ends]
    # Added to zeros, as constants of the program, so that they take no round trip.
    cotangents = [y.new_zeros(y.shape) + w.to(y.dtype) for y, w in zip(ends, weights, strict=True)]
    return outputs + list(torch.autograd.grad(ends, sources, cotangents, materialize_grads=True))


def reason_of(error):
    """The first sentence of a refusal, without the op's name."""
    message = re.sub(r"^\S+: (it needs \S+, and )?", "", str(error))
    return re.split(r"\. |\n|; ", message)[0]


def largest(tensor):
    return tensor.detach().double().nan_to_num(0, 0, 0).abs().max().item()


def difference(got, expected, exact=None, with_values=True):
    """What is wrong, if anything. With `exact` results, it allows ten times the CPU's error."""
    if len(got) != len(expected):
        return f"{len(got)} results, not {len(expected)}"
    for place, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        label = f"result {place + 1} of {len(got)}"
        ours, theirs = (torch.as_tensor([] if x is None else x).detach() for x in (ours, theirs))
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{label} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
        if not with_values or torch.equal(ours, theirs):
            continue
        rtol = TOLERANCES.get(theirs.dtype, 0)
        atol = rtol * max(1, largest(theirs)) / 10
        if exact and rtol:
            atol += 10 * largest(theirs - exact[place])
        close = torch.isclose(ours, theirs, rtol, atol, equal_nan=True) if rtol else ours == theirs
        if not close.all():
            return f"{label} has {ours[~close][:3].tolist()} for {theirs[~close][:3].tolist()}"
    return None


def in_float64(sample):
    """PyTorch's results on the same values in float64, for a sample that is ill-conditioned."""

    def widen(x):
        is_narrow = isinstance(x, torch.Tensor) and x.dtype == torch.float32
        return x.detach().double().requires_grad_(x.requires_grad) if is_narrow else x

    return run(Sample(sample.function, *tree_map(widen, sample[1:])), "cpu", {})


def have_one_distribution(pairs):
    """The enclave has another generator than the CPU, so random results are compared pooled."""
    ours, theirs = (
        torch.cat([x.detach().double().flatten() for results in side for x in results])
        for side in zip(*pairs, strict=True)
    )
    if not len(ours):
        return True
    test = stats.ks_2samp(ours.nan_to_num(), theirs.nan_to_num(), method="asymp")
    return not test.pvalue < 1e-6


def to_host(results):
    tensors = [x for found in results for x in found if isinstance(x, torch.Tensor)]
    with reading.read_together([x for x in tensors if x.device.type != "cpu"]):
        return [[x.cpu() if isinstance(x, torch.Tensor) else x for x in found] for found in results]


def check(name, samples, device, trail, findings, *, with_values=True):
    """All the samples are computed by one program, and read by one request."""
    on_cpu, on_device, ran = copies(samples, "cpu"), copies(samples, device), []
    for sample in samples:
        trail.restart()
        try:
            expected = run(sample, "cpu", on_cpu)
        except (RuntimeError, TypeError, ValueError):
            findings.refused[FAILS_ON_CPU][name] += 1
            continue
        try:
            ran.append((sample, run(sample, device, on_device), expected, trail.ops))
        except (gb.UnsupportedError, gb.ShapeError) as error:
            findings.refused[reason_of(error)][name] += 1
            continue
        except Exception as error:
            findings.wrong.append(f"{name} {sample}: {error!r}")
        if trail.has_read:
            findings.refused[READS_VALUES][name] += 1
    trail.restart()
    drawn = []
    for (sample, _, expected, ops), got in zip(ran, to_host([r[1] for r in ran]), strict=True):
        random = any(map(is_random, ops))
        wrong = difference(got, expected, with_values=with_values and not random)
        if wrong and (wrong := difference(got, expected, in_float64(sample))):
            findings.wrong.append(f"{name} {sample}: {wrong}")
            continue
        drawn += [(got, expected)] * random
        findings.matched += 1
        findings.reached.update(map(with_rule, ops))
    if drawn and with_values and not have_one_distribution(drawn):
        findings.wrong.append(f"{name}: its random results have another distribution")
