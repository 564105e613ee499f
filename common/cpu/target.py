"""Which vector instructions Numba may use on this processor."""

import platform

from numba.core import codegen, config


def _features() -> set[str]:
    # Ask what Numba compiles for, which NUMBA_CPU_FEATURES can change, and not what
    # the processor has: LLVM aborts the process on an instruction outside its target.
    listed = config.CPU_FEATURES  # type: ignore[attr-defined]
    if listed is None:
        listed = codegen.get_host_cpu_features()
    return {name[1:] for name in listed.split(",") if name.startswith("+")}


_FEATURES = _features()

#: "avx512-vnni", "avx2" or "portable".
PATH = "portable"
#: How many 32-bit numbers fill one register on that path.
LANES = 4
if {"avx512bw", "avx512vnni"} <= _FEATURES:
    PATH, LANES = "avx512-vnni", 16
elif "avx2" in _FEATURES:
    PATH, LANES = "avx2", 8

#: Whether the processor converts between fp16 and f32 by itself.
HAS_FLOAT16 = "f16c" in _FEATURES or platform.machine() in ("arm64", "aarch64")
