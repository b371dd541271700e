"""TensorFlow as a front end: its graphs are replayed onto Secrets."""

import importlib.util

from glovebox.errors import UnsupportedError

if importlib.util.find_spec("tensorflow") is None:
    raise UnsupportedError(
        "this needs TensorFlow and Keras; install Glovebox with its extra, as in "
        "`pip install '.[tensorflow]'`"
    )

from glovebox.tensorflow.wrapping import function

__all__ = ["function"]
