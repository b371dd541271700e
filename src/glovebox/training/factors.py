"""Rewrites a row's gradient so that the enclave sees its factors, and can clip without building it.

The enclave looks for a sum of products or of lookups. A framework's own autodiff may leave
transposes between those, as when a recurrent layer uses its weights at each time step.
"""

import functools
import operator

from glovebox.core.graph import Alias, Node
from glovebox.core.secret import Secret, node_of
from glovebox.primitives.product import Matmul
from glovebox.primitives.shape import Transpose
from glovebox.training.sparse import is_zeros


def factored(gradient: Secret) -> Secret:
    """The same value. If it is a sum of matrix products, no transpose follows any of them."""
    products, stack = [], [(node_of(gradient), False)]
    while stack:
        node, transposed = stack.pop()
        if isinstance(node.op, Alias):
            stack.append((node.inputs[0], transposed))
        elif len(node.type.shape) != 2:
            return gradient
        elif isinstance(node.op, Transpose):
            stack.append((node.inputs[0], transposed != (node.op.axes == (1, 0))))
        elif _adds_alike(node):
            stack += [(term, transposed) for term in node.inputs]
        elif isinstance(node.op, Matmul):
            left, right = map(Secret, node.inputs)
            products.append(node.op(right.T, left.T) if transposed else Secret(node))
        elif not is_zeros(node):
            return gradient
    return functools.reduce(operator.add, products) if products else gradient


def _adds_alike(node: Node) -> bool:
    is_sum = getattr(node.op, "name", None) == "add"
    return is_sum and all(term.type == node.type for term in node.inputs)
