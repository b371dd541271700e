"""Train and run ordinary PyTorch and Keras models on data you cannot see."""

import importlib
import importlib.util
import typing

# The enclave imports this package too, and must get none of the host's code. So nothing is loaded
# until it is named. The list of public names is in `api`.
if typing.TYPE_CHECKING:
    from glovebox import keras as keras
    from glovebox import owner as owner
    from glovebox import ray as ray
    from glovebox import tensorflow as tensorflow
    from glovebox import torch as torch
    from glovebox import trees as trees
    from glovebox.api import *  # noqa: F403
    from glovebox.api import __all__ as __all__
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if importlib.util.find_spec(f"glovebox.{name}"):
                return importlib.import_module(f"glovebox.{name}")
            api = importlib.import_module("glovebox.api")
            if name == "__all__" or name in api.__all__:
                globals()[name] = getattr(api, name)
                return globals()[name]
        raise AttributeError(f"module 'glovebox' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "keras", "owner", "ray", "tensorflow", "torch", "trees"]
