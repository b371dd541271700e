"""The PyTorch front end: an enclave as a device. See docs/pytorch.md."""

from glovebox.torch.capturing.captured import capture
from glovebox.torch.devices import device, secret, tensor
from glovebox.torch.loader import DataLoader
from glovebox.torch.private import fit_private
from glovebox.torch.saving import load, save
from glovebox.torch.scoring import export_scorer

__all__ = [
    "DataLoader",
    "capture",
    "device",
    "export_scorer",
    "fit_private",
    "load",
    "save",
    "secret",
    "tensor",
]
