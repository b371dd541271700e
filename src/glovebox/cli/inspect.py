"""`glovebox inspect`."""

import argparse
import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from glovebox.cli.display import aligned, counted, format_schema

if TYPE_CHECKING:
    from glovebox.sealed.header import ArraySpec, Header

_NEEDS_KEY = "Only the key can show that this file is whole and unaltered."


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show what anyone can read in a Glovebox file, without a key"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", help="a sealed file, grant, key or ledger")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.sealed.description import SCORER, file_kind
    from glovebox.sealed.files import read_header
    from glovebox.sealed.grant import GRANT_PREFIX
    from glovebox.sealed.ledger import LEDGER_PREFIX
    from glovebox.sealed.owner_key import KEY_PREFIX

    summary: dict[str, Any]
    with open(args.file, "rb") as stream:
        start = stream.peek()
        if start.startswith(KEY_PREFIX):
            summary, text = {"kind": "key"}, "An owner's key. Keep it secret."
        elif start.startswith(GRANT_PREFIX):
            summary, text = {"kind": "grant"}, "A grant. Only its enclave can read what it allows."
        elif start.startswith(LEDGER_PREFIX):
            summary, text = (
                {"kind": "ledger"},
                "A ledger of granted budgets. Keep it beside its key.",
            )
        else:
            header = read_header(stream)
            if file_kind(header) == SCORER:
                summary, text = _scorer(header)
            else:
                summary, text = _as_json(header), _as_text(header)
    print(json.dumps(summary, indent=2) if args.json else text)


def _scorer(header: "Header") -> tuple[dict[str, Any], str]:
    from glovebox.sealed.scorer import PARTS, scorer_description

    columns, outputs, _ = scorer_description(header)
    weights = sum(math.prod(array.shape) for array in header.arrays[len(PARTS) :])
    tables = [id.hex() for id in header.tables]
    summary = {"kind": "scorer", "version": header.version, "tables": tables}
    lines = [
        f"A sealed scorer, with {counted(weights, 'number')} as weights and statistics. "
        "`glovebox score` runs it.",
        aligned([("reads", ", ".join(columns)), ("gives", ", ".join(outputs))]),
        *(f"Table id: {id}" for id in tables),
        _NEEDS_KEY,
    ]
    return summary | {"columns": columns, "outputs": outputs, "weights": weights}, "\n".join(lines)


def _arrays(header: "Header") -> list[tuple["ArraySpec", str]]:
    """The arrays that `open` shows, each with what it holds unless that is plain numbers."""
    from glovebox.sealed.description import LEGEND, Codes, result_contents

    return [
        (array, "category" if isinstance(content, Codes) else content or "")
        for array, content in zip(header.arrays, result_contents(header), strict=True)
        if content != LEGEND
    ]


def _sealed_like(header: "Header") -> list[str]:
    from glovebox.sealed.description import sealed_like

    return [start.hex() for start in sealed_like(header)] if header.kind == "table" else []


def _as_json(header: "Header") -> dict[str, Any]:
    tables = [id.hex() for id in header.tables]
    summary = {"kind": header.kind, "version": header.version, "tables": tables}
    if header.kind == "table":
        columns, like = list(map(asdict, header.columns)), _sealed_like(header)
        return {
            **summary,
            "rows": header.rows,
            "columns": columns,
            **({"like": like} if like else {}),
        }
    arrays = [asdict(a) | ({"holds": holds} if holds else {}) for a, holds in _arrays(header)]
    if header.kind == "checkpoint":
        for array, label in zip(arrays, header.labels, strict=True):
            array["tables"] = [tables[position] for position in label]
    return {**summary, "arrays": arrays}


def _as_text(header: "Header") -> str:
    if header.kind == "table":
        size = f"{counted(header.rows, 'row')} and {counted(len(header.columns), 'column')}"
        contents = format_schema(header.columns)
    else:
        arrays = _arrays(header)
        size = counted(len(arrays), "array")
        contents = aligned(
            [(a.name, f"{a.dtype} {list(a.shape)}{holds and f' ({holds})'}") for a, holds in arrays]
        )
    return "\n".join(
        [
            f"A sealed {header.kind} of format {header.version}, with {size}:",
            contents,
            *(f"Table id: {id.hex()}" for id in header.tables),
            *(f"Sealed like the table whose id starts {start}" for start in _sealed_like(header)),
            _NEEDS_KEY,
        ]
    )
