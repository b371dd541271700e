"""A Keras model on sealed text."""

import keras
import numpy as np
import pytest
from texts import TEXTS, expected, like_bert, like_gpt2, saved

import glovebox as gb


def test_a_model_takes_the_tokens_or_the_column(box, owner):
    def load(tokenizer):
        options = {"text": "review", "tokenizer": saved(tokenizer, owner.path()), "max_tokens": 8}
        return box.load(owner.seal({"review": TEXTS}, **options), key=owner.key)

    table, (ids, mask) = load(like_bert()), expected(like_bert(), TEXTS, 8, pad_id=3)
    inputs = {key: keras.Input((8,), dtype="int32", name=key) for key in table.tokens("review")}
    embedding = keras.layers.Embedding(300, 2)
    present = keras.ops.cast(inputs["attention_mask"], "float32")[..., None]
    masking = keras.Model(inputs, embedding(inputs["input_ids"]) * present)
    vectors = embedding.get_weights()[0][ids]
    found = gb.keras.SecretModel(masking, box).predict(table.tokens("review"))
    np.testing.assert_array_equal(box.decrypt(found), vectors * mask[..., None])

    review = keras.Input((8,), dtype="int32", name="review")
    model = keras.Model(review, embedding(review))
    model.compile("sgd", "mse")
    net = gb.keras.SecretModel(model, box)
    np.testing.assert_array_equal(box.decrypt(net.predict(table)), vectors)
    net.fit(table, np.zeros_like(vectors), verbose=0)
    with pytest.warns(UserWarning, match="different tokenizers"):
        net.predict(load(like_gpt2()))
