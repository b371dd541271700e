"""Approving a joint result, checkpoint or scorer, so that the other owners can open it."""

from collections.abc import Collection, Iterator, Sequence

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.owner.keyring import not_own
from glovebox.owner.paths import refuse_overwriting, sealed_file
from glovebox.sealed.approval import Approval, file_id, own_shares
from glovebox.sealed.description import DUPLICATES, SCORER, file_kind
from glovebox.sealed.files import StrPath, atomic_write, read_owner_key
from glovebox.sealed.header import Header, byte_size
from glovebox.sealed.listing import listed_arrays
from glovebox.sealed.scorer import scorer_description

_NAME_LENGTH = 60


def approve(sealed: StrPath, key: StrPath, output: StrPath) -> str:
    """Write this owner's approval of one joint file, and return what it agrees to, as text.

    Whoever has the approval, and a key or an approval for each other table, can open that file and
    no other. Its cells cannot be shown first, and may hold any of this owner's rows.

    Raises IntegrityError, and writes nothing, if the header was altered or none of its tables was
    sealed under this key. Raises UnsupportedError for a file that takes no approvals.
    """
    refuse_overwriting(output, sealed, key)
    owner = read_owner_key(key)
    with sealed_file(sealed) as (header, _):
        _require_joint(header)
        if not (shares := own_shares(header, owner)):
            raise not_own(header, [key])
        if len(set(header.tables)) < len(header.tables):
            raise IntegrityError(
                f"Two of this {file_kind(header)}'s tables have the same id, so one of them was "
                "made to pass for the other. Approve nothing from this analyst until you know why."
            )
        summary = "\n".join(_summary(header, shares))
    with atomic_write(output, private=True) as file:
        file.write(Approval(file_id(header), shares).encode())
    return summary


def _require_joint(header: Header) -> None:
    kind = file_kind(header)
    if kind == "table":
        raise UnsupportedError(
            "This is a sealed table, and only a result, a checkpoint or a scorer of several tables "
            "is approved. To let an enclave compute on a table, use `glovebox grant`."
        )
    if len(header.tables) == 1:
        raise UnsupportedError(
            f"This {kind} depends on one table, so it needs no approval: that table's key opens it."
        )
    if not header.tags:
        raise UnsupportedError(
            f"This {kind} has format {header.version}, whose key is made of the tables' own keys, "
            "so an approval would give yours away. Ask the analyst to export it again from an "
            "upgraded enclave, or open it with a --key for each owner."
        )


def _summary(header: Header, own: Collection[bytes]) -> Iterator[str]:
    """What the owner agrees to comes last, where no list of the host's can push it out of sight."""
    kind, others = file_kind(header), len(header.tables) - len(own)
    yield f"This {kind} depends on {len(header.tables):,} tables:"
    for id in header.tables:
        yield f"  {id.hex()}  {'yours' if id in own else 'sealed under another key'}"
    size = sum(map(byte_size, header.arrays))
    yield f"It holds {size:,} bytes, which the analyst describes as:"
    yield from _scorer(header) if kind == SCORER else _arrays(header)
    yield f"File id: {file_id(header).hex()}"
    yield ""
    whoever = "whoever has it"
    if others:
        tables = "the other table" if others == 1 else f"each of the {others:,} other tables"
        whoever += f", and a key or an approval for {tables},"
    yield f"An approval lets {whoever} open this {kind}. It opens nothing else."
    yield (
        "You have not seen the cells, and the analyst chose them. Whatever the names say, they may "
        "hold any of your rows, with their ids, dates and category names."
    )
    if others:
        yield (
            "A table under another key may be the analyst's own. Check its id with the owner whom "
            "you expect, and send the approval straight to that owner, not through the analyst."
        )
    else:
        yield "All the tables are yours, so the approval alone opens it, and so does your key."
    yield "An approval cannot be taken back."


def _arrays(header: Header) -> Iterator[str]:
    arrays = listed_arrays(header)
    for array in arrays:
        spec, shape = array.spec, array.spec.shape[: -1 if array.holds == "id" else None]
        text = f"{array.holds or spec.dtype} {list(shape)}{array.remark}"
        if array.holds == DUPLICATES:
            text = "one count, of the repeated keys in a merge"
        yield f"  {_quoted([spec.name])}: {text}"
    if named := [array.spec.name for array in arrays if array.holds == "category"]:
        yield (
            f"Category names go with {_quoted(named)}: those of its rows or, for a column with "
            "published names or over 65,536 of them, all."
        )


def _scorer(header: Header) -> Iterator[str]:
    description = scorer_description(header)
    yield f"  the weights of a model that reads {_quoted(description.columns)}"
    yield f"  and gives {_quoted(description.outputs)}"
    pairs = zip(description.columns, description.names, strict=True)
    if named := [column for column, own in pairs if own]:
        yield f"All the category names of {_quoted(named)} go with it."


def _quoted(names: Sequence[str]) -> str:
    """The host wrote these. Escaped and cut, none can drive a terminal or pass for our words."""
    return ", ".join(repr(n[:_NAME_LENGTH]) + "..." * (len(n) > _NAME_LENGTH) for n in names)
