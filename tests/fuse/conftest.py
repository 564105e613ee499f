import sys

import pytest

from common.fuse import tiling


@pytest.fixture(autouse=True)
def fresh_start():
    if torch := sys.modules.get("torch"):  # test_graphs.py also runs without it.
        torch.compiler.reset()
        torch.manual_seed(0)


@pytest.fixture
def small_blocks(monkeypatch):
    """The smallest legal blocks, so that small tensors need a ragged grid."""
    monkeypatch.setattr(tiling, "BLOCK_BYTES", 0)
