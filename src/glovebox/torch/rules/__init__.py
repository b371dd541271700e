"""Translations of ATen ops to Secrets. Importing this package registers them all."""

from glovebox.torch.rules import basics, copies

__all__ = ["basics", "copies"]
