import pytest
import torch

from common.fp8 import fused


@pytest.fixture(params=["fused", "eager"])
def backend(request, monkeypatch):
    """Run a test on the CPU kernels, and on the operations that other devices use."""
    if request.param == "eager":
        monkeypatch.setattr(fused, "takes", lambda x: False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
