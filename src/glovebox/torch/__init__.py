"""The PyTorch front end: an enclave as a device. See docs/pytorch.md."""

from glovebox.torch.capturing.captured import capture
from glovebox.torch.devices import device, secret, tensor
from glovebox.torch.loader import DataLoader

__all__ = ["DataLoader", "capture", "device", "secret", "tensor"]
