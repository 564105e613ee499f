"""A ``torch.compile`` backend that fuses PyTorch operations into Pallas TPU kernels.

A call passes through `capture`, `walker`, `lowering`, `tiling` and `emitter`, in that
order. PyTorch is loaded only with the backend, so a saved kernel runs without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from common.fuse.emitter import emit
from common.fuse.graph import Graph, GraphError, Node, verify
from common.fuse.kernel import Kernel

if TYPE_CHECKING:
    from common.fuse.backend import Backend, Fallback
    from common.fuse.whitelist import WHITELIST, Rule

__all__ = [
    "WHITELIST",
    "Backend",
    "Fallback",
    "Graph",
    "GraphError",
    "Kernel",
    "Node",
    "Rule",
    "emit",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("common.fuse.backend"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
