"""JAX's own errors about a kernel, cut down to the reader's line and the reason."""

import contextlib
import re
from collections.abc import Iterator

import jax

from common.lab.errors import BriefError
from common.tpu import jaxprs
from common.tpu.errors import KernelError

_NOISE = re.compile(r" at (?:/.*?|\S+)\.py:\d+| Please file an issue.*")


@contextlib.contextmanager
def of_tracing() -> Iterator[None]:
    """An ordinary slip in the reader's Python keeps its own error and traceback."""
    try:
        yield
    except (ValueError, IndexError, NotImplementedError) as error:
        raise _refusal("JAX", error, str(error)) from error
    except (AttributeError, TypeError) as error:
        if not re.search(r"AbstractRef|Ref[<{]|TransformedRef", str(error)):
            raise
        hint = "A Ref is not an array: read it with `ref[...]` to compute with it."
        raise _refusal("JAX", error, f"{hint} ({error})") from error


@contextlib.contextmanager
def of_lowering() -> Iterator[None]:
    try:
        yield
    except BriefError:
        raise
    except Exception as error:
        raise _refusal("Mosaic lowering", error, str(error)) from error


@contextlib.contextmanager
def of_interpreter() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).strip().splitlines()[-1]
        if "xla.sdy" in reason:
            reason = "An AbstractMesh has no devices to run on: use a Mesh."
        raise KernelError(f"the interpreter stopped. {reason}") from error


@contextlib.contextmanager
def of_compiling() -> Iterator[None]:
    """JAX's interpreter lacks some things that a TPU has."""
    try:
        with of_interpreter():
            yield
    except (NotImplementedError, TypeError) as error:
        raise KernelError(
            f"the interpreter of JAX {jax.__version__} cannot run this kernel, though "
            f"it can be checked and simulated. {type(error).__name__}: {error}"
        ) from error


def _refusal(who: str, error: Exception, message: str) -> KernelError:
    reason = _NOISE.sub("", message.strip().split("\n\n")[0])
    if "matmul acc to be 32-bit" in message:
        reason = "The MXU sums in 32 bits: pass `preferred_element_type=jnp.float32`."
    if message.startswith("Invalid shape for `swap`"):
        reason += " A store does not broadcast: give it a value of the Ref's shape."
    return KernelError(f"{who} refuses the code at {jaxprs.blame(error)}. {reason}")
