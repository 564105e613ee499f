"""What the Numba kernels share: how they are compiled, threads, and vector code."""

from common.cpu.compiling import inline, kernel
from common.cpu.target import HAS_FLOAT16, LANES, PATH
from common.cpu.threads import threads_for

__all__ = ["HAS_FLOAT16", "LANES", "PATH", "inline", "kernel", "threads_for"]
