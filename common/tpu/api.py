"""The functions that labs call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from common.tpu import chips, compat, jaxprs, launches, mosaic, refusals, semaphores
from common.tpu import topology as topologies
from common.tpu.chips import Chip
from common.tpu.dtypes import check_types
from common.tpu.errors import KernelError
from common.tpu.evaluator import Ledger
from common.tpu.ops import Launch
from common.tpu.ordering import Order
from common.tpu.playback import Playback, Script
from common.tpu.races import check_memory
from common.tpu.simulator import Simulator
from common.tpu.spans import Names
from common.tpu.timeline import Timeline

Function = Callable[..., Any]


def run(fn: Function, *args: Any, chip: str | Chip = "v4", check: bool = True) -> Any:
    """The result of `fn(*args)`, a JAX function that holds Pallas TPU kernels.

    On a TPU this is `jax.jit(fn)(*args)`. Elsewhere the kernels are checked and then
    interpreted, so a mistake raises `KernelError` where JAX's interpreter would hang.
    `check=False` skips the check, and with it that promise.
    """
    target = chips.named(chip)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args)):
        raise TypeError("`run` needs arrays, but was given a ShapeDtypeStruct.")
    return _prepare(fn, args, target, check)(*args)


def prepare(
    fn: Function,
    *args: Any,
    chip: str | Chip = "v4",
    check: bool = True,
    exact: bool = False,
) -> Function:
    """`run` in two halves: check and compile `fn` now, and return it to be called.

    Only the shapes and types of `args` count, so the check holds for any values.
    `exact` makes the interpreter round after every operation, as NumPy does. Otherwise
    XLA may fuse a multiply with an add, or divide by multiplying, which is faster.
    """
    return _prepare(
        fn, jax.eval_shape(lambda *same: same, *args), chips.named(chip), check, exact
    )


def check(fn: Function, *args: Any, chip: str | Chip = "v4") -> None:
    """Raise `KernelError` if a kernel in `fn(*args)` is wrong, without running it.

    It finds deadlocks, races, copies never waited for, semaphores left over, indices
    out of range, reads of unwritten memory, VMEM overflow, types that `chip` lacks, and
    whatever Mosaic's lowering refuses. An output that is not wholly written is legal,
    and gets a warning. A `jax.ShapeDtypeStruct` may stand for any array in `args`.
    """
    _check(fn, args, chips.named(chip))


def simulate(
    fn: Function,
    *args: Any,
    chip: str | Chip = "v4",
    topology: Sequence[int] | None = None,
) -> Timeline:
    """Predict how long the kernels in `fn(*args)` take. The rest of `fn` is not timed.

    `topology` gives the chips along x, y and z, up to (4, 4, 4); by default, the
    smallest usual slice that holds the mesh. Device i is chip i, counting along x
    first; so is position i of a `jax.sharding.AbstractMesh`, which needs no devices.
    A `jax.ShapeDtypeStruct` may stand for any array in `args`. Of the mistakes that
    `check` finds, only a deadlock is raised.
    """
    target = chips.named(chip)
    with compat.targeting(target):
        calls, ledger = _follow(_trace(fn, args), args, target)
    if not calls:
        raise KernelError("nothing to simulate. The function calls no Pallas kernel.")
    if ledger.uncertain:
        raise KernelError(
            f"cannot predict a time. What the code at {ledger.uncertain} does depends "
            "on data. Only scalars in SMEM are followed, and only when real arrays are "
            "passed."
        )
    meshes = [call.mesh.chips for call in calls]
    sides = topologies.holding(1 + max(map(max, meshes)), topology)
    cores = 1 + max(core.number for call in calls for core in call.streams)
    names = Names(max(meshes, key=len), cores)
    simulator = Simulator(target, sides, names)
    for call in calls:
        semaphores.check_progress(Playback(Script(call)))
        simulator.run(call)
    beyond = {
        f"a {target.name}": target.name != "v4",
        "changed constants": target not in chips.CHIPS.values(),
        "more than 2 x 2 chips": max(sides) > 2 or sides[2] > 1,
        "BlockSpecs": any(b.padded for call in calls for b in call.buffers.values()),
    }
    unvalidated = tuple(what for what, is_used in beyond.items() if is_used)
    return Timeline(simulator.spans, target, names, unvalidated)


def listing(fn: Function, *args: Any, chip: str | Chip = "v4") -> str:
    """The Mosaic MLIR of each kernel in `fn(*args)`: what the TPU compiler is given."""
    with compat.targeting(chips.named(chip)):
        modules = mosaic.modules(_lower(_trace(fn, args)))
    if not modules:
        raise KernelError("nothing to list. No Pallas kernel's result is returned.")
    return "\n".join(modules)


def _prepare(
    fn: Function, args: Sequence[Any], chip: Chip, check: bool, exact: bool = False
) -> Function:
    if jax.default_backend() == "tpu":
        return jax.jit(fn)
    if check:
        _check(fn, args, chip)
    with compat.targeting(chip, interpret=True):
        traced = _trace(fn, args)
        with refusals.of_compiling():
            compiled = traced.lower().compile(compat.EXACT if exact else None)

    def interpret(*args: Any) -> Any:
        with refusals.of_interpreter(), compat.interpreting():
            return jax.block_until_ready(compiled(*args))

    return interpret


def _check(fn: Function, args: Sequence[Any], chip: Chip) -> None:
    with compat.targeting(chip):
        traced = _trace(fn, args)
        calls, ledger = _follow(traced, args, chip)
        if ledger.faults:
            raise KernelError(ledger.faults[0])
        for body in dict.fromkeys(call.kernel.body for call in calls):
            check_types(body, chip)
        for call in calls:
            script = Script(call)
            semaphores.check_progress(play := Playback(script))
            check_memory(play, order := Order(script))
            semaphores.check_leftovers(play, order)
        _lower(traced)


def _trace(fn: Function, args: Sequence[Any]) -> Any:
    with refusals.of_tracing():
        # A new function each time, or JAX would miss an edit to one that `fn` calls.
        return jax.jit(lambda *args: fn(*args)).trace(*args)


def _lower(traced: Any) -> Any:
    with refusals.of_lowering():
        return traced.lower(lowering_platforms=("tpu",))


def _follow(
    traced: Any, args: Sequence[Any], chip: Chip
) -> tuple[list[Launch], Ledger]:
    leaves = jax.tree.leaves(args)
    known = [None if isinstance(x, jax.ShapeDtypeStruct) else x for x in leaves]
    return launches.trace(jaxprs.translate(traced.jaxpr), known, chip)
