"""Translations of ATen ops to Secrets. Importing this package registers them all."""

from glovebox.torch.rules import basics, copies, embeddings, layer_norm, softmax

__all__ = ["basics", "copies", "embeddings", "layer_norm", "softmax"]
