"""The PyTorch front end: an enclave as a device. See docs/pytorch.md."""

from glovebox.torch.devices import device, secret, tensor

__all__ = ["device", "secret", "tensor"]
