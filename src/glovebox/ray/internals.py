"""All that Glovebox uses of Ray's private interface: two settings that Ray reads only once."""

from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]


def allow_other_machines(allowed: bool) -> bool:
    """If allowed, Ray finds its address by a route to a public server. Returns the old setting."""
    before: bool = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = allowed
    return before


def forget_token() -> None:
    """Ray would otherwise take one cluster's access token to the next."""
    AuthenticationTokenLoader.instance().reset_cache()
