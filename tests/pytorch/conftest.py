import pytest
import torch

import glovebox as gb


@pytest.fixture(scope="session")
def device(box):
    """The shared embedded enclave, as a PyTorch device."""
    return gb.torch.device(box)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
