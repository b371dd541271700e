"""Many enclaves as one, placed by Ray. See docs/ray.md."""

try:
    import ray  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'gb.ray needs Ray. Install it with: pip install "glovebox-ml[ray]"', name="ray"
    ) from error

from glovebox.ray.pool import Pool

__all__ = ["Pool"]
