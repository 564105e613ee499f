"""The options that every CPU kernel is compiled with."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

# A vectorised sum adds in another order, which needs "reassoc", and "contract" allows
# fused multiply-adds. `fastmath=True` would also assume that nothing is NaN or inf.
_FASTMATH = {"reassoc", "contract", "nsz"}


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `numba.njit`, for loops that should vectorise.

    Compiled code is kept on disk if there is a folder to write it to. Numba compiles
    again only when the kernel's own file changes, so a kernel must take no constant
    and no helper from another file.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(fastmath=_FASTMATH, nogil=True, parallel=parallel)(
            function
        )
        with suppress(RuntimeError):  # No such folder: compile in every process.
            compiled.enable_caching()
        return compiled

    return decorate
