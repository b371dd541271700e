"""`Table.tokens`: a column of text as the inputs of a language model."""

from glovebox.core.secret import Secret
from glovebox.core.types import INT32
from glovebox.errors import TableError
from glovebox.ops.gaps import with_misses_as_gaps
from glovebox.ops.masks import mask_of, masked, unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.select import where
from glovebox.ops.tokens import tokenizer_of
from glovebox.rows.records import plain
from glovebox.sealed.text import NO_TOKEN


def model_inputs(name: str, column: Secret) -> dict[str, Secret]:
    """See `Table.tokens`. The results carry the column's mask."""
    if not has_kind(column, "text"):
        raise TableError(
            f"{name!r} does not hold text, so it has no tokens. The owner seals a column of text "
            "with --text, --tokenizer and --max-tokens"
        )
    ids = plain(with_misses_as_gaps(unmasked(column)))
    present = ids != NO_TOKEN
    inputs = {
        "input_ids": where(present, ids, tokenizer_of(column).pad_id),
        "attention_mask": present.astype(INT32),
    }
    return {key: masked(values, mask_of(column)) for key, values in inputs.items()}
