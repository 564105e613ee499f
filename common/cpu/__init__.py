"""What the Numba kernels share: how they are compiled and how they use threads."""

from common.cpu.compiling import kernel
from common.cpu.threads import threads_for

__all__ = ["kernel", "threads_for"]
