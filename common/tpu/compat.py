"""Making JAX behave as a TPU on a laptop, the same way in each version we support."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import callback, dispatch
from jax._src.pallas.mpmd import mpmd_map_p
from jax._src.pallas.pallas_call import pallas_call_p
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import (
    AbstractDevice,
    AbstractMesh,
    get_abstract_mesh,
    use_abstract_mesh,
)

from common.tpu.chips import Chip

CPU_DEVICES = 8
_ONE_AT_A_TIME = threading.RLock()  # The interpreter and our patches are global.
_DEVICE_KINDS = {"v4": "TPU v4", "v5e": "TPU v5e", "v5p": "TPU v5p", "v6e": "TPU v6e"}

#: XLA's options for rounding after every operation.
EXACT: dict[str, Any] = {
    "xla_disable_hlo_passes": "algsimp",
    "xla_backend_optimization_level": 0,
    # YNNPACK's fusions misread the broadcasts that "algsimp" would have simplified, so
    # that x - x.sum(0) is wrong on a large array of rank 3.
    "xla_cpu_experimental_ynn_fusion_type": "",
}
if jax.__version_info__ < (0, 12):  # XLA's older emitters compile sooner.
    EXACT["xla_cpu_use_fusion_emitters"] = False


def provide_devices() -> None:
    """Ask for CPU devices to stand for chips, unless the caller has seen to that."""
    asked = "device_count" in os.environ.get("XLA_FLAGS", "")
    if not asked and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):  # JAX has started: it is too late.
            jax.config.update("jax_num_cpu_devices", CPU_DEVICES)


def core_mesh(cores: int = 1) -> Any:
    """The `mesh=` of a `pl.kernel` on this many cores of a chip. Its axis is "core"."""
    if hasattr(pltpu, "TensorCoreMesh"):
        return pltpu.TensorCoreMesh(axis_name="core", num_cores=cores)
    return pltpu.create_tensorcore_mesh("core", num_cores=cores)


@contextlib.contextmanager
def targeting(chip: Chip, interpret: bool = False) -> Iterator[None]:
    """Trace and lower every kernel for `chip`, or to be interpreted as on it."""
    device = AbstractDevice(_DEVICE_KINDS[chip.name], chip.cores, platform="tpu")
    info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip.name), chip.cores)
    # A copy happens as it starts. The checker has shown that its timing cannot matter.
    params = pltpu.InterpretParams(dma_execution_mode="eager") if interpret else None
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        enter = stack.enter_context
        if get_abstract_mesh().empty:  # Otherwise the caller has used `jax.set_mesh`.
            enter(use_abstract_mesh(AbstractMesh((), (), abstract_device=device)))
        # Inside a shard_map JAX looks at that mesh's own devices, which are CPUs.
        registry = sys.modules[pltpu.TpuInfo.__module__].registry
        enter(mock.patch.dict(registry, cpu=lambda: info))
        stack.callback(pltpu.get_tpu_info.cache_clear)
        enter(pltpu.force_tpu_interpret_mode(params))  # type: ignore[arg-type]
        # A kernel that was built before this call has already chosen its mode.
        for primitive in (pallas_call_p, mpmd_map_p):
            bind = functools.partial(
                _bind, primitive.bind, threading.get_ident(), params
            )
            enter(mock.patch.object(primitive, "bind", bind))
        yield


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Run what was compiled for the interpreter."""
    with _ONE_AT_A_TIME, mock.patch.object(callback, "io_callback_impl", _call_back):
        try:
            yield
            jax.effects_barrier()
        except BaseException:
            reset_interpreter()
            raise


def reset_interpreter() -> None:
    """Forget a failed run, which JAX would otherwise raise again on the next."""
    pltpu.reset_tpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()


def _bind(
    bind: Callable[..., Any], thread: int, mode: Any, *args: Any, **params: Any
) -> Any:
    if threading.get_ident() != thread:
        return bind(*args, **params)
    if mode and "meshes" in params:
        cores = max(params["meshes"][0].shape.values())
        mode = dataclasses.replace(mode, num_cores_or_threads=cores)
    return bind(*args, **params | {"interpret": mode or False})


def _call_back(*args: Any, callback: Callable[..., Any], **_: Any) -> Any:
    """Hand the interpreter NumPy arrays.

    JAX would copy them to a device, on a pool with one thread for each device. When a
    mesh uses every device, all those threads are in here, and the copy never starts.
    """
    return jax.tree.map(np.asarray, callback(*map(np.array, args)))
