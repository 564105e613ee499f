"""Running a kernel over its grid, with the copies that its BlockSpecs stand for.

Those copies are not in the jaxpr, since the TPU compiler adds them. We add them in the
order that JAX's own `emit_pipeline` uses: fetch the next block, wait for this one,
compute, start to write it back, and wait for the one before to be written.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from common.tpu.cores import CoreTracer
from common.tpu.evaluator import now
from common.tpu.memory import Buffer, Cut, View
from common.tpu.ops import Copy, Wait
from common.tpu.program import SEMAPHORES, Kernel, Value, Window

Point = tuple[int, ...]
_SEMAPHORE = Value(space=SEMAPHORES, name="the pipeline's semaphore")


def split_axis(kernel: Kernel, grid: Sequence[int], cores: int) -> int | None:
    """The "parallel" axis that a chip's cores share out: if possible, an even one."""
    axes = [axis for axis in kernel.parallel_axes if grid[axis] >= cores > 1]
    return min(axes, key=lambda axis: grid[axis] % cores, default=None)


@dataclass
class _Visit:
    """A run of grid steps that all see the same block of an array."""

    block: View  # what the kernel's Ref stands for
    copy: Copy
    first: int
    last: int


class _Pipeline:
    """The visits of one BlockSpec. Each gets a buffer of its own."""

    def __init__(
        self, tracer: CoreTracer, ref: Value, window: Window, array: View, output: bool
    ) -> None:
        self.tracer, self.ref, self.window = tracer, ref, window
        self.array, self.output = array, output
        self.visits: list[_Visit] = []
        self.current = self.started = self.finished = 0

    def plan(self, points: Sequence[Point], prefetched: list[View]) -> None:
        previous = None
        for count, point in enumerate(points):
            indices = self.tracer.run(self.window.index_map, [*point, *prefetched])
            indices = [now(index) for index in indices]
            if None in indices:
                site = self.tracer.launch.site
                self.tracer.ledger.uncertain = self.tracer.ledger.uncertain or site
            if indices != previous:
                self.visits.append(self.visit(indices, count))
            self.visits[-1].last, previous = count, indices

    def visit(self, indices: list[int | None], count: int) -> _Visit:
        tracer, window, site = self.tracer, self.window, self.tracer.launch.site
        cuts: list[Cut] = []
        for index, size, unit, padding, length in zip(
            indices, window.sizes, window.units, window.padding, self.array.shape,
            strict=True,
        ):  # fmt: skip
            if index is None:
                cuts.append((None, min(size, length), 1))
                continue
            start = index * unit - padding
            if length and not -padding <= start < length:
                tracer.fault(
                    f"out of range. The BlockSpec of `{self.ref.name}`, in the kernel "
                    f"at {site}, asks for block {tuple(indices)} of size "
                    f"{window.sizes}, outside an array of shape {self.array.shape}."
                )
            inside = range(length)[max(start, 0) : max(start + size, 0)]
            cuts.append((inside.start, len(inside), 1))
        part = self.array.cut(cuts)
        buffer = tracer.launch.buffer((self.ref, count), self.ref, padded=True)
        block = View.whole(buffer, tracer.core)
        moved = block._replace(shape=part.shape)  # At an edge, less than the block.
        source, target = (moved, part) if self.output else (part, moved)
        done = View.whole(Buffer(_SEMAPHORE), tracer.core)
        return _Visit(block, Copy(source, target, None, done, site), count, count)

    def start(self, visits: int) -> None:
        for visit in self.visits[self.started : visits]:
            self.tracer.emit(visit.copy)
            self.started += 1

    def finish(self, visits: int) -> None:
        for visit in self.visits[self.finished : max(visits, 0)]:
            copy = visit.copy
            self.tracer.emit(Wait(copy.received, copy.source.nbytes, copy.site))
            self.finished += 1

    def fetch_ahead(self, count: int) -> None:
        """Fill the free slots: with two, in the last step before they are needed."""
        if not self.output and count == self.visits[self.current].last:
            self.start(self.current + self.window.slots)

    def before(self, count: int) -> View:
        visit = self.visits[self.current]
        if count == visit.first and self.output:
            self.finish(self.current + 1 - self.window.slots)  # Its slot must be free.
        elif count == visit.first:
            self.start(self.current + 1)
            self.finish(self.current + 1)
            self.tracer.follow(visit.copy.source, visit.block)
        return visit.block

    def write_back(self, count: int) -> None:
        if self.output and count == self.visits[self.current].last:
            self.start(self.current + 1)

    def after(self, count: int) -> None:
        visit = self.visits[self.current]
        if self.output and count == visit.first:
            self.finish(self.current + 2 - max(self.window.slots, 2))
        if count == visit.last:
            self.current += 1


def run(tracer: CoreTracer, args: Sequence[Any], grid: Sequence[int]) -> None:
    """Follow one core through one call of a kernel, whose inputs hold `args`."""
    launch, kernel = tracer.launch, tracer.launch.kernel
    refs = _operands(tracer, args)
    points = _points(tracer, grid)
    pipelines = {
        i: _Pipeline(tracer, kernel.body.inputs[i], window, refs[i], i >= kernel.inputs)
        for i, window in kernel.windows.items()
        if points
    }
    resident = list(kernel.body.inputs)
    for pipeline in pipelines.values():
        pipeline.plan(points, refs[: kernel.prefetched])
        if pipeline.window.sizes != pipeline.array.shape:
            resident += [pipeline.ref] * (pipeline.window.slots - 1)

    with tracer.allocate(resident, launch.site):
        for pipeline in pipelines.values():
            pipeline.start(0 if pipeline.output else max(pipeline.window.slots - 1, 1))
        for count, point in enumerate(points):
            places = list(zip(point, grid, strict=True))
            tracer.program = [places[axis] for axis in kernel.program_axes]
            tracer.axes.update(zip(kernel.grid_names, tracer.program, strict=False))
            if len(points) > 1:
                tracer.jump(loops=True)
            for pipeline in pipelines.values():
                pipeline.fetch_ahead(count)
            for i, pipeline in pipelines.items():
                refs[i] = pipeline.before(count)
            tracer.run(kernel.body, refs)
            for pipeline in pipelines.values():
                pipeline.write_back(count)
            for pipeline in pipelines.values():
                pipeline.after(count)
        for pipeline in pipelines.values():
            pipeline.finish(pipeline.started)
    tracer.leave()


def _operands(tracer: CoreTracer, args: Sequence[Any]) -> list[Any]:
    """The whole array behind each of the kernel's Refs."""
    launch, kernel = tracer.launch, tracer.launch.kernel
    buffers: list[Buffer] = []
    for i, ref in enumerate(kernel.body.inputs):
        array = kernel.windows[i].array if i in kernel.windows else ref
        given = i < kernel.inputs or i in kernel.aliases
        if i in kernel.aliases and not {i, kernel.aliases[i]} & kernel.windows.keys():
            buffers.append(buffers[kernel.aliases[i]])
        else:
            # Cores may take turns to overwrite a pipelined output that nobody reads.
            is_spare = i in kernel.unused and i in kernel.windows
            key = (i, tracer.core.number) if is_spare else i
            buffers.append(launch.buffer(key, array, filled=given))
        if i < kernel.inputs:
            tracer.inputs[buffers[i]] = args[i]
        elif (
            i < kernel.inputs + kernel.outputs and not given and i not in kernel.unused
        ):
            launch.outputs[buffers[i]] = None
    # A scalar that the body closes over comes in as itself.
    return [
        View.whole(buffer, tracer.core) if buffer.value.space else args[i]
        for i, buffer in enumerate(buffers)
    ]


def _points(tracer: CoreTracer, grid: Sequence[int]) -> list[Point]:
    """This core's grid steps, in order."""
    kernel, cores = tracer.launch.kernel, tracer.chip.cores
    ranges = [range(size) for size in grid]
    if (axis := split_axis(kernel, grid, cores)) is not None:
        share = math.ceil(grid[axis] / cores)
        ranges[axis] = ranges[axis][share * tracer.core.number :][:share]
    count = math.prod(map(len, ranges))
    tracer.ledger.operations += count * kernel.operations_a_point
    tracer.ledger.expect(count * kernel.body.least_operations, tracer.launch.site)
    return list(itertools.product(*ranges))
