"""A preprocessing layer's `adapt`, in the enclave."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import require
from glovebox.errors import UnsupportedError
from glovebox.frame.table import Table
from glovebox.keras.state import as_variables, weights_of
from glovebox.ops.gaps import with_gaps
from glovebox.ops.masks import mask_of, unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.shape import concatenate
from glovebox.rows.moments import mean_and_variance
from glovebox.rows.quantiles import bin_boundaries
from glovebox.tensorflow import derived
from glovebox.training.column_order import column_orders
from glovebox.training.encodings import TrainedOn
from glovebox.training.host_values import host_value
from glovebox.training.state import State


def adapt(runtime: Runtime, state: State, layer: Any, x: Any) -> None:
    """Adapt a Normalization or a Discretization. Plain data is left to Keras, and stays public."""
    require(
        isinstance(layer, keras.Layer) and hasattr(layer, "adapt"),
        "adapt takes a layer that has an adapt method, such as Normalization, and then its data",
    )
    title = f"layer {layer.name!r} ({type(layer).__name__})"
    derived.follow(layer)
    if not any(isinstance(leaf, Secret | Table) for leaf in tree.leaves(x)):
        for host in map(host_value, weights_of(layer)):
            host.settle(host.outdated)  # The new statistics owe nothing to earlier reads.
        layer.adapt(x)
        state.forget(weights_of(layer))
        return
    rows = _rows(title, x)
    runtime.require_own([rows])
    if type(layer).adapt is keras.layers.Normalization.adapt:
        variables, values = _normalization(runtime, title, layer, rows)
    elif type(layer).adapt is keras.layers.Discretization.adapt:
        variables, values = _discretization(runtime, title, layer, rows)
    else:
        raise UnsupportedError(
            f"the adapt of {title} reads plain values, and the enclave has no version of it. "
            "Use Keras's own Normalization or Discretization, or adapt the layer on public rows"
        )
    handles = runtime.handles(values)
    (trained_on := TrainedOn()).add([rows])
    sealed = column_orders([rows])[0] or not all(handle.free for handle in handles)
    state.replace(as_variables(variables), handles, trained_on, None, title if sealed else None)
    for variable in as_variables(variables):
        host_value(variable).is_weight = True
    derived.follow(layer)  # It may have been built just now.


def _rows(title: str, x: Any) -> Secret:
    """As in Keras, a list holds batches."""
    batches = x if isinstance(x, list | tuple) else [x]
    require(
        not any(isinstance(batch, Table | Mapping | list | tuple) for batch in batches),
        f'{title} is adapted on one Secret, as it is called: a column such as table["age"], or '
        "several joined by gb.stack(columns, axis=1)",
    )
    rows = concatenate(batches) if len(batches) > 1 else as_secret(batches[0])
    require(rows.ndim and rows.size, f"{title} needs rows to adapt on, not shape {rows.shape}")
    require(not has_kind(rows, "id"), f"{title} cannot be adapted on ids, which are hashes")
    keep = mask_of(rows)
    return rows if keep is None else with_gaps(unmasked(rows), keep)


def _normalization(
    runtime: Runtime, title: str, layer: Any, x: Secret
) -> tuple[list[Any], list[Secret]]:
    require(
        layer.input_mean is None,
        f"{title} was given a mean and a variance. To adapt it, make it without them",
    )
    shape = tuple(layer.get_build_config()["input_shape"]) if layer.built else x.shape
    if x.ndim == 1 and shape[1:] == (1,):
        x = x[:, None]  # As a model does with a column.
    require(
        all(-len(shape) <= axis < len(shape) for axis in layer.axis),
        f"{title} has axis={layer.axis}, which data of shape {x.shape} lacks",
    )
    kept = sorted({axis % len(shape) for axis in layer.axis})
    require(
        not kept or (len(shape) == x.ndim and all(shape[a] == x.shape[a] for a in kept)),
        f"{title} was built for shape {shape}, and cannot be adapted on shape {x.shape}",
    )
    require(
        x.ndim > 1 or tuple(layer.axis) != (-1,),
        f"{title} would learn a mean for each of these {len(x)} rows. For one column, make it "
        "with axis=None, or pass x[:, None]",
    )
    found = mean_and_variance(runtime, x, tuple(a for a in range(x.ndim) if a not in kept))
    if not layer.built:
        layer.build(x.shape if 0 in kept else (None, *x.shape[1:]))
    variables = [layer.adapt_mean, layer.adapt_variance]
    return variables, [s.astype(np.dtype(v.dtype)) for s, v in zip(found, variables, strict=True)]


def _discretization(
    runtime: Runtime, title: str, layer: Any, x: Secret
) -> tuple[list[Any], list[Secret]]:
    require(
        layer.num_bins is not None,
        f"{title} was given bin_boundaries. To adapt it, make it with num_bins instead",
    )
    require(layer.num_bins > 1, f"{title} needs num_bins of at least 2, not {layer.num_bins}")
    if not derived.learns_boundaries(layer):
        raise UnsupportedError(
            f"{title} has a call of its own, which would need its boundaries on the host. Move "
            "that code to a layer before or after a plain Discretization"
        )
    found = bin_boundaries(runtime, x, layer.num_bins)
    return [derived.boundaries_of(layer, len(found))], [found]
