"""`adapt` for lookup layers and FeatureSpace. A vocabulary is made of public facts alone."""

from collections.abc import Mapping
from typing import Any

import keras

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.errors import UnsupportedError
from glovebox.frame.table import Table
from glovebox.keras import adapting
from glovebox.keras.inputs import require_columns
from glovebox.ops.meaning import has_kind
from glovebox.ops.origins import Origin, origins
from glovebox.ops.vocabulary import MAX_TABULATED, public_values
from glovebox.tensorflow import lookup_internals, lookup_layers
from glovebox.training.state import State

LOOKUPS = (*lookup_layers.LOOKUPS, keras.utils.FeatureSpace, keras.layers.TextVectorization)


def adapt_lookups(runtime: Runtime, state: State, layer: Any, x: Any) -> None:
    """For a layer of one of the classes in LOOKUPS. Plain data is left to the layer's own adapt."""
    if not any(isinstance(leaf, Secret | Table) for leaf in tree.leaves(x)):
        layer.adapt(x)
    elif isinstance(layer, keras.utils.FeatureSpace):
        _adapt_space(runtime, state, layer, x)
    else:
        layer.set_vocabulary(_vocabulary(layer, x))


def _adapt_space(runtime: Runtime, state: State, space: Any, x: Any) -> None:
    require(isinstance(x, Table | Mapping), "a FeatureSpace adapts to a Table or a dict of columns")
    require_columns(space.features, x, "the feature")
    for name, feature in space.features.items():
        if isinstance(column := x[name], Secret) and feature.dtype.startswith("float"):
            require(
                not has_kind(column, "id") and not any(o.is_codes for o in origins(column)),
                f"the feature {name!r} is a float, but its column holds categories or ids. Make it "
                "string_categorical, or ask the owner to seal it with --numeric",
            )
    layers = {
        name: space.preprocessors[name] for name in lookup_internals.adaptable_features(space)
    }
    # Every vocabulary is found first, so that a refusal changes nothing.
    vocabularies = {
        name: _vocabulary(layer, x[name])
        for name, layer in layers.items()
        if isinstance(layer, LOOKUPS) and isinstance(x[name], Secret)
    }
    for name, layer in layers.items():
        column = x[name] if isinstance(x[name], Secret) else keras.ops.convert_to_numpy(x[name])
        column = column[:, None] if column.ndim == 1 else column
        if name in vocabularies:
            layer.set_vocabulary(vocabularies[name])
        elif isinstance(layer, LOOKUPS):
            layer.adapt(column)
        else:
            adapting.adapt(runtime, state, layer, column)
    lookup_internals.finish_adapting(space)


def _vocabulary(layer: Any, x: Any) -> list[Any]:
    title = f"layer {layer.name!r} ({type(layer).__name__})"
    if not isinstance(layer, lookup_layers.LOOKUPS):
        raise UnsupportedError(
            f"{title} cannot run in the enclave, which holds no free text. For a column of "
            "categories, use StringLookup"
        )
    require(isinstance(x, Secret), f'{title} adapts to one Secret, such as table["job"]')
    require(
        not lookup_internals.has_fixed_vocabulary(layer),
        f"{title} was given its vocabulary, so it cannot be adapted",
    )
    require(
        not has_kind(x, "id"),
        f"{title} cannot take ids, which are hashes. Ask the owner to seal the column with "
        "--categorical and --publish",
    )
    if layer.output_mode == "tf_idf":
        raise UnsupportedError(
            f"{title} needs each token's frequency for tf_idf, which is secret. Give it a "
            "vocabulary and idf_weights"
        )
    as_strings = isinstance(layer, keras.layers.StringLookup)
    found = dict.fromkeys(token for origin in origins(x) for token in _tokens(origin, as_strings))
    # The empty name comes first, as Keras drops it from the end of a saved vocabulary.
    tokens = sorted(
        (token for token in found if token not in (layer.mask_token, layer.oov_token)),
        key=lambda token: token != "",
    )
    require(tokens, f"{title} would have an empty vocabulary, as the column has no other values")
    size = len(tokens) + layer.num_oov_indices
    size += layer.mask_token is not None and layer.output_mode == "int"
    if size > (layer.max_tokens or size):
        raise UnsupportedError(
            f"{title} has max_tokens={layer.max_tokens}, and the column needs {size}. Which tokens "
            "are the most frequent is secret, so raise max_tokens, or give the layer a vocabulary"
        )
    return tokens


def _tokens(origin: Origin, as_strings: bool) -> list[Any]:
    if origin.is_codes:
        names = origin.public_names()
        if as_strings:
            return list(names)
        numbers = lookup_layers.named_numbers(origin)
        return [number for name, number in zip(names, numbers, strict=True) if name]
    if (values := public_values([origin])) is None:
        raise UnsupportedError(
            f"a vocabulary is public, but {origin.title} has neither public categories nor a "
            f"declared range of at most {MAX_TABULATED:,} whole numbers. Ask the owner to seal it "
            "with --range, with --categorical and --publish, or with --schema. Or give the layer a "
            "vocabulary, or use Hashing, which needs none"
        )
    return list((values.astype(str) if as_strings else values).tolist())
