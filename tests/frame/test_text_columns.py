"""A column of text in a Table, against the tokenizer's own padding and truncation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scorers import export
from support import Owner
from texts import TEXTS, WORDS, expected, like_bert, like_gpt2, saved, stored

import glovebox as gb

BERT, GPT2, LENGTH, PAD = like_bert(), like_gpt2(), 8, 3
ROWS = np.arange(len(TEXTS))
COLUMNS = {"review": TEXTS, "row": ROWS, "odd": ROWS % 2}


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return Owner(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def seal(owner):
    def seal(columns=COLUMNS, tokenizer=BERT, length=LENGTH):
        path = saved(tokenizer, owner.path())
        return owner.seal(columns, text="review", tokenizer=path, max_tokens=length)

    return seal


@pytest.fixture(scope="module")
def table(box, owner, seal):
    return box.load(seal(), key=owner.key)


def assert_holds(box, table, texts, length=LENGTH, column="review"):
    found = box.decrypt(table.tokens(column))
    ids, mask = expected(BERT, texts, length, PAD)
    assert_array_equal(found["input_ids"], ids)
    assert_array_equal(found["attention_mask"], mask)


def test_tokens_are_a_models_inputs(box, table):
    assert_holds(box, table, TEXTS)
    assert {x.dtype.name for x in table.tokens("review").values()} == {"int32"}
    own = table.schema["review"].tokenizer
    assert (own.name, own.vocab_size, own.pad_id) == (None, BERT.get_vocab_size(), PAD)
    assert f"text, 8 tokens  a tokenizer file (digest {own.digest[:12]})" in repr(table)


def test_a_tokenizer_without_a_pad_token_pads_with_its_end_token(box, owner, seal):
    table, end = box.load(seal(tokenizer=GPT2, length=20), key=owner.key), 261
    found, (ids, mask) = box.decrypt(table.tokens("review")), expected(GPT2, TEXTS, 20, end)
    assert ((ids == end) & (mask == 1)).any(), "a text must hold the token that pads"
    assert_array_equal(found["input_ids"], ids)
    assert_array_equal(found["attention_mask"], mask)
    assert_array_equal(box.decrypt(table["review"].isna()), np.equal(TEXTS, ""))


def test_text_follows_its_rows(box, table):
    assert_holds(box, table[table["odd"] == 1], TEXTS[1::2])
    assert_holds(box, table.sort_values("row", ascending=False), TEXTS[::-1])
    assert_holds(box, table[table["odd"] == 0].head(3), TEXTS[:6:2])
    assert_holds(box, table.rename(columns={"review": "r"}), TEXTS, column="r")
    assert_holds(box, table.assign(copy=table["review"]), TEXTS, column="copy")
    assert_holds(box, box.compute(table), TEXTS)
    for part in table.split(0.5, seed=0) + table.split(0.5, seed=0, stratify="odd"):
        assert_holds(box, part, [TEXTS[row] for row in box.decrypt(part["row"])])


def test_a_gap_is_the_empty_text(box, table):
    assert_holds(box, table.dropna(), [text for text in TEXTS if text])
    assert_holds(box, table.fillna(0), TEXTS)
    odd = [text * (row % 2) for row, text in enumerate(TEXTS)]
    assert_holds(box, table.assign(review=table["review"].where(table["odd"] == 1)), odd)
    turned = table.assign(other=table["review"][::-1])
    filled = [text or other for text, other in zip(TEXTS, TEXTS[::-1], strict=True)]
    assert_holds(box, turned.fillna({"review": turned["other"]}), filled)
    looked_up = table.assign(review=gb.take(table["review"], table["row"] + 10, axis=0))
    assert_holds(box, looked_up, TEXTS[10:] + [""] * 10)


def test_merge_carries_text(box, owner, table):
    keys = owner.lend({"row": [3, 99, 0]}, box)
    assert_holds(box, keys.merge(table, on="row", how="left"), [TEXTS[3], "", TEXTS[0]])
    assert_holds(box, keys.merge(table, on="row"), [TEXTS[3], TEXTS[0]])


def test_concat_pads_to_the_longest(box, owner, seal, table):
    short = box.load(seal({"review": ["good", "bad film"]}, length=4), key=owner.key)
    both = gb.concat([short, owner.lend({"row": [1]}, box), table])
    assert_holds(box, both, ["good", "bad film", "", *TEXTS])
    assert both.schema["review"].tokenizer == table.schema["review"].tokenizer


def test_two_tokenizers_are_not_mixed(box, owner, seal, table):
    other = box.load(seal(tokenizer=GPT2), key=owner.key)
    for mix in (
        lambda: gb.concat([table, other]),
        lambda: gb.concatenate([table["review"], other["review"]]),
        lambda: gb.where(table["odd"] == 1, table["review"], other["review"]),
        lambda: table["review"] == other["review"],
    ):
        with pytest.raises(gb.TableError, match=r"tokenized differently.*one --tokenizer"):
            mix()
    with pytest.raises(gb.TableError, match="text in one table and numbers of shape"):
        gb.concat([table, owner.lend({"review": np.zeros((2, LENGTH), "i4")}, box)])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: t.features(["row", "review"]), "makes no feature.*table.tokens"),
        (lambda t: t[["review", "row"]], "part of a matrix.*table.tokens"),
        (lambda t: t.tokens("row"), "does not hold text.*--text"),
        (lambda t: t.tokens("reviews"), "did you mean 'review'"),
        (lambda t: t.groupby("review").size(), "holds text.*grouped by"),
        (lambda t: t.groupby("odd").mean(), "holds text, so it has no mean"),
        (lambda t: t.sort_values("review"), "holds text.*sorted by"),
        (lambda t: t.merge(t, on="review"), "holds text.*matched"),
        (lambda t: t["review"].value_counts(), "holds text.*value_counts"),
        (lambda t: t["review"].isin(["bad"]), "holds tokens"),
        (lambda t: t["review"] == "bad", "holds tokens"),
        (lambda t: t.fillna({"review": "none"}), "only the owner tokenizes"),
    ],
)
def test_what_text_cannot_do_is_refused(table, use, message):
    with pytest.raises(gb.Error, match=message):
        use(table)


def test_summaries_skip_text(box, table):
    assert list(table.describe()) == ["", "row", "odd"]
    assert list(table.groupby("odd").mean(numeric_only=True)) == ["odd", "row"]


def test_a_model_is_not_given_the_stored_form(box, owner, table):
    with pytest.raises(gb.ShapeError, match=r"table\.tokens"):
        export(box, table["review"], owner.path())


def test_exported_text_opens_as_its_tokens(box, owner, table):
    box.export(table[table["odd"] == 1], path := owner.path())
    assert_array_equal(owner.open(path)["review"], stored(BERT, TEXTS[1::2], LENGTH))
    box.export({"review": gb.take(table["review"], table["row"][:2] + 11, axis=0)}, path)
    assert_array_equal(owner.open(path)["review"], stored(BERT, [TEXTS[11], ""], LENGTH))


def test_text_larger_than_the_enclave_is_streamed(small, cramped, tmp_path):
    rows, length = np.arange(2400), 512
    options = {"text": "review", "tokenizer": saved(BERT, tmp_path), "max_tokens": length}
    sealed = cramped.owner.seal({"review": np.resize(WORDS, len(rows)), "row": rows}, **options)
    assert sealed.stat().st_size > 4 << 20
    table = cramped.load(small, sealed)
    found = cramped.exported(small, **table[table["row"] % 7 == 0].tokens("review"))
    ids, mask = expected(BERT, WORDS, length, PAD)
    assert_array_equal(found["input_ids"], ids[rows[::7] % len(WORDS)])
    assert_array_equal(found["attention_mask"], mask[rows[::7] % len(WORDS)])
