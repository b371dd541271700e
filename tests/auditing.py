"""A lower bound on the epsilon of a private call, from all the sums that it releases.

A dishonest host records the measurements of an honest call, and sends them again and again to
tables with and without planted rows. It states a norm so small that every row exceeds it, which
leaves all clipping to the enclave.

Gaussian noise is told from its shifted self by one number, mu: the shift over the deviation. Mu
gives epsilon exactly, and k planted rows shift the sums at most k times as far as one. So a few
runs with a crowd of equal rows bound one row's mu closely.
"""

import numpy as np
import pytest
from scipy import optimize, stats
from support import record_requests, source_of

# The chance that one of the two confidence bounds in `least_mu` fails.
_DOUBT = 1e-8
_UNDERSTATEMENT = 1e-6


class Recording:
    """The measurements that `call(table)` asks for. The table's columns are all in the enclave."""

    def __init__(self, box, table, call):
        with pytest.MonkeyPatch.context() as patch:
            requests = record_requests(box, patch)
            call(table)
        # No connection gives a value this id, so the call can be made on any.
        self._requests = [x | {"id": -1} for x in requests if x["type"].startswith("measure")]
        self._columns = {handle.id: place for place, handle in source_of(table).whole.items()}

    def replay(self, box, table):
        """All the sums from `table`, each in units of the deviation that the enclave states."""
        source, found = source_of(table), []
        for request in self._requests:
            if request["type"] == "measure":
                norm = request["norm"] * _UNDERSTATEMENT
                box._session.request(request | {"table": source.names.label.id, "norm": norm})
            else:
                columns = [source.whole[self._columns[id]].id for id in request["columns"]]
                reply = box._session.request(request | {"columns": columns})
                found.append(reply["sums"] / reply["deviation"])
        return np.concatenate(found)


def least_mu(absent, present, direction):
    """A lower bound on mu, from [runs, sums] of each table. Other runs must give the `direction`.

    It takes the noise to be Gaussian, independent and of one deviation, and measures that.
    """
    runs, size = absent.shape
    shift = (present.mean(0) - absent.mean(0)) @ direction / np.linalg.norm(direction)
    squares = sum(((x - x.mean(0)) ** 2).sum() for x in (absent, present))
    most_deviation = np.sqrt(squares / stats.chi2.ppf(_DOUBT, 2 * (runs - 1) * size))
    # Without noise, all that is left is the rounding of the means.
    return shift / max(most_deviation, 1e-12) - stats.norm.isf(_DOUBT) * np.sqrt(2 / runs)


def epsilon_of(mu, delta):
    """That of the Gaussian mechanism, by Balle and Wang (2018). NaN counts as no privacy."""

    def excess(epsilon):
        above, below = stats.norm.logcdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return np.exp(above) - np.exp(epsilon + below) - delta

    if not mu < 1000:
        return np.inf
    return optimize.brentq(excess, 0, 1e6) if mu > 0 and excess(0) > 0 else 0.0
