"""Differential privacy: one `mechanism`, and `sgd`, which uses it. The guarantee rests on these."""
