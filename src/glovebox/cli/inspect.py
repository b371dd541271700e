"""`glovebox inspect`."""

import argparse
import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from glovebox.cli.display import aligned, counted, format_schema

if TYPE_CHECKING:
    from glovebox.sealed.approval import Approval
    from glovebox.sealed.header import Header
    from glovebox.sealed.listing import ListedArray

_NEEDS_KEY = "Only the key can show that this file is whole and unaltered."


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show what anyone can read in a Glovebox file, without a key"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    parser.add_argument(
        "file", metavar="FILE", help="a sealed file, grant, roster, approval, key or ledger"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.sealed.approval import MAX_APPROVAL_SIZE, parse_approval
    from glovebox.sealed.description import SCORER, file_kind
    from glovebox.sealed.files import read_header
    from glovebox.sealed.grant import GRANT_PREFIX
    from glovebox.sealed.ledger import LEDGER_PREFIX
    from glovebox.sealed.owner_key import APPROVAL_PREFIX, KEY_PREFIX
    from glovebox.sealed.person_grant import read_grant_file
    from glovebox.sealed.pool_grant import MAX_POOL_GRANT_SIZE, POOL_GRANT_PREFIX, parse_pool_grant

    summary: dict[str, Any]
    with open(args.file, "rb") as stream:
        start = stream.peek()
        if start.startswith(KEY_PREFIX):
            summary, text = {"kind": "key"}, "An owner's key. Keep it secret."
        elif start.startswith(GRANT_PREFIX):
            summary, text = {"kind": "grant"}, "A grant. Only its enclave can read what it allows."
        elif start.startswith(POOL_GRANT_PREFIX):
            grants, _ = read_grant_file(stream, MAX_POOL_GRANT_SIZE + 1)
            summary, text = _pool_grant([*parse_pool_grant(grants)])
        elif _is_roster(start):
            summary, text = _roster(args.file)
        elif start.startswith(APPROVAL_PREFIX):
            summary, text = _approval(parse_approval(stream.read(MAX_APPROVAL_SIZE + 1)))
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


def _pool_grant(keys: list[str]) -> tuple[dict[str, Any], str]:
    from glovebox.owner.roster import pool_fingerprint

    fingerprint = pool_fingerprint(keys)
    lines = [
        f"A grant for a pool of {counted(len(keys), 'enclave')}, with these keys:",
        *(f"  {key}" for key in keys),
        f"Pool fingerprint: {fingerprint}",
        "Each has an equal part of any budget. Only they can read what the grant allows.",
    ]
    return {"kind": "pool grant", "fingerprint": fingerprint, "keys": keys}, "\n".join(lines)


def _is_roster(start: bytes) -> bool:
    text = start.decode(json.detect_encoding(start), errors="replace")
    return text.lstrip().startswith("{") and '"members"' in text


def _roster(path: str) -> tuple[dict[str, Any], str]:
    from glovebox.owner.roster import pool_fingerprint, read_roster

    members = read_roster(path)
    fingerprint = pool_fingerprint(member.key for member in members)
    lines = [
        f"A roster of {counted(len(members), 'enclave')}:",
        aligned([(member.address, member.key) for member in members]),
        f"Pool fingerprint: {fingerprint}",
        "Whoever wrote this file chose these keys. Trust the fingerprint only once someone you "
        "trust has confirmed that they run every one of these enclaves.",
    ]
    listed = [{"address": member.address, "key": member.key} for member in members]
    return {"kind": "roster", "fingerprint": fingerprint, "members": listed}, "\n".join(lines)


def _scorer(header: "Header") -> tuple[dict[str, Any], str]:
    from glovebox.sealed.scorer import scorer_description

    description = scorer_description(header)
    columns, outputs = description.columns, description.outputs
    weights = sum(math.prod(header.arrays[at].shape) for at in description.weights(header))
    summary = {"kind": "scorer", **_identity(header)}
    lines = [
        f"A sealed scorer, with {counted(weights, 'number')} as weights and statistics. "
        "`glovebox score` runs it.",
        aligned([("reads", ", ".join(columns)), ("gives", ", ".join(outputs))]),
        *_identity_lines(header),
        _NEEDS_KEY,
    ]
    return summary | {"columns": columns, "outputs": outputs, "weights": weights}, "\n".join(lines)


def _approval(approval: "Approval") -> tuple[dict[str, Any], str]:
    from glovebox.sealed.approval import APPROVAL_VERSION

    file, tables = approval.file.hex(), [id.hex() for id in approval.shares]
    lines = [
        f"An approval of one joint file, for {counted(len(tables), 'table')}. Keep it private.",
        f"File id: {file}",
        *(f"Table id: {id}" for id in tables),
    ]
    summary = {"kind": "approval", "version": APPROVAL_VERSION, "file": file, "tables": tables}
    return summary, "\n".join(lines)


def _identity(header: "Header") -> dict[str, Any]:
    from glovebox.sealed.approval import file_id

    joint = {"file": file_id(header).hex()} if header.tags else {}
    return {"version": header.version, **joint, "tables": [id.hex() for id in header.tables]}


def _identity_lines(header: "Header") -> list[str]:
    identity = _identity(header)
    lines = [f"Table id: {id}" for id in identity["tables"]]
    if header.tags:
        lines.append(f"File id: {identity['file']}")
        lines.append("It opens with a key or an approval for each of these tables.")
    elif len(header.tables) > 1:
        lines.append("It opens with the keys of all these tables, and takes no approvals.")
    return lines


def _sealed_like(header: "Header") -> list[str]:
    from glovebox.sealed.description import sealed_like

    return [start.hex() for start in sealed_like(header)] if header.kind == "table" else []


def _as_json(header: "Header") -> dict[str, Any]:
    from glovebox.sealed.listing import listed_arrays

    summary = {"kind": header.kind, **_identity(header)}
    if header.kind == "table":
        columns, like = list(map(asdict, header.columns)), _sealed_like(header)
        return {
            **summary,
            "rows": header.rows,
            "columns": columns,
            **({"like": like} if like else {}),
        }
    arrays = [
        asdict(spec) | {key: x for key, x in (("holds", holds), ("filtered", filtered)) if x}
        for spec, holds, filtered in listed_arrays(header)
    ]
    if header.kind == "checkpoint":
        for array, label in zip(arrays, header.labels, strict=True):
            array["tables"] = [header.tables[position].hex() for position in label]
    return {**summary, "arrays": arrays}


def _describe(array: "ListedArray") -> str:
    holds = array.holds and f" ({array.holds})"
    return f"{array.spec.dtype} {list(array.spec.shape)}{holds}{array.remark}"


def _as_text(header: "Header") -> str:
    from glovebox.sealed.listing import listed_arrays

    if header.kind == "table":
        size = f"{counted(header.rows, 'row')} and {counted(len(header.columns), 'column')}"
        contents = format_schema(header.columns)
    else:
        arrays = listed_arrays(header)
        size = counted(len(arrays), "array")
        contents = aligned([(array.spec.name, _describe(array)) for array in arrays])
    return "\n".join(
        [
            f"A sealed {header.kind} of format {header.version}, with {size}:",
            contents,
            *_identity_lines(header),
            *(f"Sealed like the table whose id starts {start}" for start in _sealed_like(header)),
            _NEEDS_KEY,
        ]
    )
