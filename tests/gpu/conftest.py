import pytest
import torch

from raybat.device import claim_device


@pytest.fixture(scope="session")
def gpu():
    """The device, configured as in a worker."""
    return claim_device(min(4, torch.get_num_threads()), gpu=True)
