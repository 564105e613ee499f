"""The options that every CPU kernel is compiled with."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

# A vectorised sum adds in another order, which needs "reassoc", and "contract" allows
# fused multiply-adds. `fastmath=True` would also assume that nothing is NaN or inf.
_FASTMATH = {"reassoc", "contract", "nsz"}


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `numba.njit`, for loops that should vectorise.

    Compiled code is kept on disk if there is a folder to write it to. It is compiled
    again after a change to any file beside the kernel's own, or in ``common/cpu``.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        # Numba watches only the kernel's own file, but names its cache after this.
        folder = Path(function.__code__.co_filename).parent
        function.__qualname__ = f"{function.__name__}_{_digest(folder)}"
        compiled = numba.njit(fastmath=_FASTMATH, nogil=True, parallel=parallel)(
            function
        )
        with suppress(RuntimeError):  # No such folder: compile in every process.
            compiled.enable_caching()
        return compiled

    return decorate


def inline(function: Callable[..., Any]) -> Any:
    """A decorator for a piece of a kernel, which may take and return blocks.

    Its arithmetic stays in the order written. Plain Python cannot call it.
    """
    return numba.njit(  # type: ignore[call-overload]
        function,
        fastmath=False,
        forceinline=True,
        error_model="numpy",
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


@functools.cache
def _digest(folder: Path) -> str:
    sources = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
