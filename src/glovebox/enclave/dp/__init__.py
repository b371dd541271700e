"""Differentially private training. Every step that the guarantee rests on is in this package."""
