"""Run, check and time Pallas TPU kernels without a TPU.

Import this before JAX first computes, and it provides eight CPU devices to stand for
chips.
"""

from common.tpu import compat
from common.tpu.api import check, listing, prepare, run, simulate
from common.tpu.chips import CHIPS, Chip
from common.tpu.compat import core_mesh
from common.tpu.errors import KernelError
from common.tpu.measurements import published
from common.tpu.timeline import Timeline

compat.provide_devices()

__all__ = [
    "CHIPS",
    "Chip",
    "KernelError",
    "Timeline",
    "check",
    "core_mesh",
    "listing",
    "prepare",
    "published",
    "run",
    "simulate",
]
