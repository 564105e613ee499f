"""Following a function outside its kernels, to find each call of one on each chip."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.tpu import grids
from common.tpu.chips import Chip
from common.tpu.cores import CoreTracer
from common.tpu.errors import KernelError
from common.tpu.evaluator import Evaluator, Later, Ledger, cannot_follow, now
from common.tpu.memory import Core
from common.tpu.ops import Launch
from common.tpu.program import Block, Kernel, Mesh, Step

_CONTROL_FLOW = {"cond", "scan", "while"}


def trace(
    program: Block, args: Sequence[Any], chip: Chip
) -> tuple[list[Launch], Ledger]:
    """What every core does in every kernel. An argument that is not known is None."""
    host = _Host(Ledger(), chip)
    host.run(program, args)
    return list(host.launches.values()), host.ledger


class _Host(Evaluator):
    def __init__(self, ledger: Ledger, chip: Chip) -> None:
        super().__init__(ledger, {})
        self.chip, self.mesh, self.position = chip, Mesh(), 0
        self.launches: dict[tuple[Step, int], Launch] = {}
        self.calls: Counter[tuple[Step, int]] = Counter()

    def execute(self, step: Step, args: list[Any]) -> list[Any] | None:
        if step.kind in _CONTROL_FLOW and "kernel" not in step.kinds:
            return self.compute(step, args)
        return super().execute(step, args)

    def compute(self, step: Step, args: list[Any]) -> list[Any] | None:
        if "kernel" in step.kinds:
            raise cannot_follow(step)
        return super().compute(step, args)

    def do_run_state(self, step: Step, args: list[Any]) -> None:
        (body,) = step.bodies
        self.run(body, [None] * len(body.inputs))

    def do_shard_map(self, step: Step, args: list[Any]) -> None:
        if "kernel" not in step.kinds:
            return
        outer = self.mesh, self.position, self.axes
        mesh = self.mesh = step.params["mesh"]
        (body,), sizes = step.bodies, tuple(mesh.axes.values())
        # Inside another shard_map we already stand on one chip.
        positions = [self.position] if self.axes else range(len(mesh.chips))
        calls = (s for s in body.steps if "kernel" in s.kinds)
        each = sum(call.least_operations for call in calls)
        self.ledger.expect(each * len(positions), step.site)
        for position in positions:
            indices = map(int, np.unravel_index(position, sizes))
            places = zip(indices, sizes, strict=True)
            self.position, self.axes = (
                position,
                dict(zip(mesh.axes, places, strict=True)),
            )
            shards = map(self.shard, args, step.params["specs"], body.inputs)
            self.run(body, list(shards))
        self.mesh, self.position, self.axes = outer

    def shard(self, array: Any, spec: tuple[Any, ...], local: Any) -> Later:
        """This chip's part of an array."""
        part = tuple(
            slice(self.index_on(names) * size, (self.index_on(names) + 1) * size)
            if names
            else slice(None)
            for names, size in zip(spec, local.shape, strict=False)
        )
        return Later(lambda whole: np.asarray(whole)[part], array)

    def do_kernel(self, step: Step, args: list[Any]) -> None:
        kernel: Kernel = step.params["kernel"]
        if kernel.cores > self.chip.cores:
            raise KernelError(
                f"too many cores. The kernel at {step.site} asks for {kernel.cores}, "
                f"but a {self.chip.name} chip has {self.chip.cores}."
            )
        self.ledger.expect(step.least_operations, step.site)
        grid = [now(self.read(size)) for size in kernel.grid]
        if None in grid:
            raise KernelError(
                f"cannot tell what this kernel does. The grid at {step.site} "
                "depends on data: pass real arrays, or `check=False` to `tpu.run`."
            )
        self.calls[step, self.position] += 1
        launch = self.launches.setdefault(
            (step, self.calls[step, self.position]),
            Launch(kernel, self.mesh, step.site, self.scopes),
        )
        is_split = grids.split_axis(kernel, grid, self.chip.cores) is not None
        cores = self.chip.cores if is_split else kernel.cores
        tracers = [
            CoreTracer(
                self.ledger, self.axes, launch, Core(self.position, n), self.chip
            )
            for n in range(cores)
        ]
        for tracer in tracers:
            if kernel.core_axis:
                tracer.axes[kernel.core_axis] = (tracer.core.number, cores)
            grids.run(tracer, args[len(args) - kernel.inputs :], grid)
