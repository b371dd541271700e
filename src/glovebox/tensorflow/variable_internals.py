"""What following a variable needs of Keras beyond its public API. Check it on each upgrade."""

from keras.src.backend.common.symbolic_scope import in_symbolic_scope

# Whether Keras is running a layer only to learn its output's shape.
__all__ = ["in_symbolic_scope"]
