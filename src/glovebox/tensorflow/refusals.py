"""The error that lists what the enclave cannot run: each part, its line and its remedy."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras

from glovebox.errors import UnsupportedError
from glovebox.tensorflow import remedies
from glovebox.tensorflow.source_lines import Line, created_at, raised_at

_PART = "glovebox_part"


class Part(NamedTuple):
    """Something that a user would know by its title. `layer` may be a metric or an op too."""

    title: str
    layer: Any = None


def part_of(kind: str, layer: Any) -> Part:
    return Part(f"{kind} {layer.name!r} ({type(layer).__name__})", layer)


class Finding(NamedTuple):
    """`line` is within the part's own code, and `caller` is the user's line that called it."""

    part: Part
    reason: str
    remedy: str | None
    line: Line | None = None
    caller: Line | None = None


def refusal(whole: str, findings: Iterable[Finding]) -> UnsupportedError:
    by_part: dict[str, list[Finding]] = {}
    for finding in findings:
        by_part.setdefault(finding.part.title, []).append(finding)
    lines = [f"the enclave cannot run these parts of {whole}:"]
    for title, own in by_part.items():
        lines.append(f"  {title}: {'; '.join(dict.fromkeys(f.reason for f in own))}")
        places = {(f.line, f.caller): f for f in own}.values()
        details = [*map(_place, places), *(finding.remedy for finding in own)]
        lines += [f"    {detail}" for detail in dict.fromkeys(details) if detail]
    return UnsupportedError("\n".join(lines))


def _place(finding: Finding) -> str | None:
    if finding.line:
        return f"at {finding.line.quoted()}"
    layer = finding.part.layer
    match [] if layer is None else created_at(_maker(layer), layer.name):
        case [line]:
            return f"created at {line.quoted()}"
        case []:
            return f"called at {finding.caller.quoted()}" if finding.caller else None
        case lines:
            return f"created at {' or '.join(map(str, lines))}"


def _maker(layer: Any) -> str:
    """What the user calls to make it. A function of keras.ops names its ops after itself."""
    if isinstance(layer, keras.Operation) and not isinstance(layer, keras.Layer):
        return re.sub(r"_[0-9]+$", "", layer.name)
    return type(layer).__name__


@contextlib.contextmanager
def blaming(part: Part) -> Iterator[None]:
    """Note the part on any exception, unless one within it has."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_PART, part)
        raise


@contextlib.contextmanager
def refusing_python(whole: str) -> Iterator[None]:
    """Explain the error of code that needs a tensor's value, however Keras has wrapped it."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        chain = list(_origins(error))[::-1]
        for origin in chain:
            if found := remedies.for_error(origin):
                part = next((vars(e)[_PART] for e in chain if _PART in vars(e)), Part(whole))
                raise refusal(whole, [Finding(part, *found, raised_at(origin))]) from error
        raise


@contextlib.contextmanager
def refusing_layers(whole: str, layers: Iterable[Any]) -> Iterator[None]:
    """Blame a failure on the layers that can never run. Keras stops at their inputs' dtype."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        findings = [
            Finding(part_of("layer", layer), "it takes text", remedy)
            for layer in layers
            if (remedy := remedies.BY_LAYER.get(type(layer).__name__))
        ]
        if not findings:
            raise
        raise refusal(whole, findings) from error


def _origins(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
