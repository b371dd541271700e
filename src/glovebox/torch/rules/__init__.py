"""Translations of ATen ops to Secrets. Importing this package registers them all."""

from glovebox.torch.rules import (
    basics,
    convolution,
    copies,
    embeddings,
    layer_norm,
    normalization,
    padding,
    pooling,
    recurrent,
    resampling,
    softmax,
)

__all__ = [
    "basics",
    "convolution",
    "copies",
    "embeddings",
    "layer_norm",
    "normalization",
    "padding",
    "pooling",
    "recurrent",
    "resampling",
    "softmax",
]
