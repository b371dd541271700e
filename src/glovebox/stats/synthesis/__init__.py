"""Synthetic tables: a graphical model, fitted on the host to noisy marginals, and its rows."""

from glovebox.stats.synthesis.call import synthesize

__all__ = ["synthesize"]
