"""Following a kernel's body on one core, and writing down what that core does."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from common.tpu import vector
from common.tpu.chips import Chip
from common.tpu.errors import KernelError, Site
from common.tpu.evaluator import Evaluator, Ledger, cannot_follow, now
from common.tpu.memory import Buffer, Core, Cut, View, fits, footprint, span_text
from common.tpu.ops import BARRIER, Copy, Launch, Mark, Op, Signal, Touch, Wait, Work
from common.tpu.program import SEMAPHORES, SMEM, VMEM, Part, Recast, Step, Value

OVERHEAD = "overhead"
_ENTER, _LEAVE = Work(12, OVERHEAD), Work(11, OVERHEAD)
_LOOP, _MARKER = Work(2, OVERHEAD), Work(1, OVERHEAD)
_BARRIER = Value(space=SEMAPHORES, name=BARRIER)


class CoreTracer(Evaluator):
    """Appends to `launch.streams[core]`. The value of a Ref is a `View`."""

    def __init__(
        self,
        ledger: Ledger,
        axes: dict[Any, tuple[int, int]],
        launch: Launch,
        core: Core,
        chip: Chip,
    ) -> None:
        super().__init__(ledger, dict(axes))
        self.launch, self.core, self.chip = launch, core, chip
        self.stream: list[Op] = launch.streams.setdefault(core, [_ENTER])
        self.needs: vector.Demand = defaultdict(float)  # since the last wait or branch
        self.marked: tuple[str, ...] = ()
        self.program: list[tuple[int, int]] = []  # (program_id, num_programs) by axis
        self.inputs: dict[Buffer, Any] = {}  # the caller's arrays
        self.scalars: dict[Buffer, np.ndarray] = {}  # SMEM, with None where unknown
        self.allocated: list[tuple[Value, int]] = []
        self.visits: Counter[Step] = Counter()

    # Time

    def flush(self) -> None:
        """End a stretch of arithmetic."""
        if any(self.needs.values()):  # Work on empty arrays needs nothing.
            self.stream.append(vector.stretch(self.needs))
        self.needs.clear()

    def mark(self) -> None:
        if self.scopes != self.marked:
            self.flush()
            self.stream += [Mark(self.scopes), _MARKER]
            self.marked = self.scopes

    def spend(self, demand: vector.Demand) -> None:
        self.mark()
        for unit, cycles in demand.items():
            self.needs[unit] += cycles

    def emit(self, op: Copy | Signal | Wait) -> None:
        if self.guessing:
            raise self.cannot_tell(
                f"Whether the code at {self.guessing} runs depends on data",
                f"it holds a copy or a semaphore, at {op.site}",
            )
        self.mark()
        self.flush()
        self.stream.append(op)

    def jump(self, loops: bool) -> None:
        self.flush()
        if loops:
            self.stream.append(_LOOP)

    def leave(self) -> None:
        self.mark()
        self.flush()
        self.stream.append(_LEAVE)

    def compute(self, step: Step, args: list[Any]) -> list[Any] | None:
        if step.bodies and any(isinstance(arg, View) for arg in args):
            raise cannot_follow(step)
        if step not in self.ledger.demands:
            self.ledger.demands[step] = vector.demand(step, self.chip)
        if demand := self.ledger.demands[step]:
            self.spend(demand)
        return super().compute(step, args)

    def do_delay(self, step: Step, args: list[Any]) -> None:
        if (nanoseconds := now(args[0])) is None:
            self.ledger.uncertain = self.ledger.uncertain or step.site
        self.mark()
        self.flush()
        self.stream.append(Work((nanoseconds or 0) * self.chip.clock_hz / 1e9, "delay"))

    # Mistakes

    @property
    def name(self) -> str:
        return self.launch.name(self.core)

    def fault(self, problem: str) -> None:
        if not self.guessing and not self.ledger.faults:
            self.ledger.faults.append(problem)

    def cannot_tell(self, cause: str, consequence: str) -> KernelError:
        return KernelError(
            f"cannot tell what this kernel does. {cause}, and {consequence}. Only "
            "scalars in SMEM are followed, and only when real arrays are passed. "
            "`tpu.run(..., check=False)` goes ahead unchecked."
        )

    def known(self, value: Value, what: str, site: Site) -> int:
        number = now(self.read(value))
        if number is None:
            raise self.cannot_tell(
                f"The {what} at {site} depends on data", "what follows depends on that"
            )
        return int(number)

    # Memory

    @contextmanager
    def allocate(self, values: Sequence[Value], site: Site) -> Iterator[None]:
        before = self.allocated
        self.allocated = before + [(value, footprint(value)) for value in values]
        sheet, limit = self.chip.sheet, self.launch.kernel.vmem_limit
        for space, room in [
            (VMEM, min(sheet.vmem_capacity_bytes, limit or sheet.vmem_capacity_bytes)),
            (SMEM, sheet.smem_capacity_bytes),
        ]:
            sizes: Counter[str] = Counter()
            for value, size in self.allocated:
                sizes[value.name or "unnamed"] += size if value.space == space else 0
            if sizes.total() > room:
                owner = "`vmem_limit_bytes` allows" if room == limit else "a core has"
                largest = [f"`{n}` {b:,}" for n, b in sizes.most_common(3) if b]
                self.fault(
                    f"{space} overflow. The kernel at {site} needs {sizes.total():,} "
                    f"bytes, but on {self.chip.name} {owner} {room:,}. Largest, with "
                    f"padding and every slot counted: {', '.join(largest)}."
                )
        yield
        self.allocated = before

    def view(self, part: Part, site: Site, checked: bool = True) -> View:
        view: View = self.values[part.ref]
        for move in part.path:
            if isinstance(move, Recast):
                view = view._replace(shape=move.shape, bits=move.bits, axes=None)
                continue
            cuts: list[Cut] = []
            for axis, index in enumerate(move):
                start = None if index.start.shape else now(self.read(index.start))
                size = self.known(index.size, "length", site) if index.size else None
                cuts.append((start, size, index.stride))
                count, length = 1 if size is None else size, view.shape[axis]
                if checked and not fits(start or 0, count, index.stride, length):
                    span = range(start or 0, (start or 0) + count * index.stride)
                    self.fault(
                        f"out of range. At {site}, {self.name} indexes `{view}` with "
                        f"{span_text(span)} on axis {axis}, whose length is {length}."
                    )
            view = view.cut(cuts)
        return view

    def semaphore(self, part: Part, site: Site) -> View:
        view = self.view(part, site)
        if not view.exact and not self.ledger.faults:
            raise self.cannot_tell(
                f"Which of `{view}` is meant at {site} depends on data",
                "it is a semaphore",
            )
        return View(view.buffer, view.home, view.box, (), 32, ())

    def cells(self, view: View) -> np.ndarray:
        """What we know of a whole buffer in SMEM."""
        buffer = view.buffer
        if buffer not in self.scalars:
            self.scalars[buffer] = np.empty(buffer.value.shape, dtype=object)
            self.scalars[buffer][...] = now(self.inputs.get(buffer))
        return self.scalars[buffer]

    def store(self, view: View, data: Any) -> None:
        """Follow a write of `data`, which is None if unknown."""
        if view.space == SMEM:
            cells = self.cells(view)
            if data is None or self.guessing or not view.exact or view.axes is None:
                cells[view.slices] = None
            else:
                cells[view.slices] = np.reshape(data, [len(span) for span in view.box])
        self.inputs.pop(view.buffer, None)

    def fetch(self, view: View) -> Any:
        """The contents of a view if they are known: those of SMEM, or of an input."""
        if not view.exact or view.axes is None or view.bits != view.buffer.value.bits:
            return None
        whole = self.cells(view) if view.space == SMEM else self.inputs.get(view.buffer)
        if (whole := now(whole)) is None:
            return None
        return now(np.reshape(np.asarray(whole)[view.slices], view.shape).copy())

    def follow(self, source: View, target: View) -> None:
        """Follow the data of a local copy, if it lands in SMEM."""
        whole = target.space == SMEM and source.nbytes == target.nbytes
        self.store(target, self.fetch(source) if whole else None)

    def access(self, step: Step, writes: bool, masked: bool = False) -> View:
        view = self.view(step.params["part"], step.site, checked=not masked)
        if view.space == VMEM:
            unit = vector.STORE if writes else vector.LOAD
            self.spend({unit: vector.registers(view.shape, view.bits)})
        certain = view.exact and not masked and not self.guessing
        touched = view if certain else view._replace(exact=False)
        self.stream.append(Touch(touched, writes, step.site, "fallback" in step.params))
        return view

    def do_get(self, step: Step, args: list[Any]) -> list[Any]:
        view = self.access(step, writes=False)
        return [self.fetch(view) if view.space == SMEM and not view.shape else None]

    def do_swap(self, step: Step, args: list[Any]) -> None:
        view = self.access(step, writes=True)
        self.store(view, now(args[1]) if view.space == SMEM else None)

    def do_addupdate(self, step: Step, args: list[Any]) -> None:
        view = self.access(step, writes=False)
        self.spend({vector.ADD: vector.registers(view.shape)})
        self.store(self.access(step, writes=True), None)

    def do_masked_load(self, step: Step, args: list[Any]) -> None:
        self.access(step, writes=False, masked=step.params["masked"])

    def do_masked_swap(self, step: Step, args: list[Any]) -> None:
        self.store(self.access(step, writes=True, masked=step.params["masked"]), None)

    def do_run_scoped(self, step: Step, args: list[Any]) -> list[Any]:
        (body,), padded = step.bodies, step.params["pipeline"]
        self.visits[step] += 1
        scratch = body.inputs[len(args) :]
        buffers = [
            self.launch.buffer((value, self.visits[step]), value, padded=padded)
            for value in scratch
        ]
        with self.allocate(scratch, step.site):
            return self.run(body, args + [View.whole(b, self.core) for b in buffers])

    def do_program_id(self, step: Step, args: list[Any]) -> list[Any]:
        return [self.program[step.params["axis"]][0]]

    def do_num_programs(self, step: Step, args: list[Any]) -> list[Any]:
        return [self.program[step.params["axis"]][1]]

    # Copies and semaphores

    def peer(self, step: Step) -> Core:
        """The core that a step's `device_id` names: by default, our own."""
        device, site = step.params["device"], step.site
        mesh, core_axis = self.launch.mesh, self.launch.kernel.core_axis
        if isinstance(device, Value):  # A logical id counts along all the mesh's axes.
            device = {tuple(mesh.axes): device}
        elif not isinstance(device, dict):
            device = dict(zip([*mesh.axes, core_axis], device or (), strict=False))
        if step.params.get("core"):
            device = device | {core_axis: step.params["core"]}

        at = {name: index for name, (index, _) in self.axes.items()}
        for names, value in device.items():
            index = given = self.known(value, "`device_id`", site)
            size = 1
            for name in reversed(names if isinstance(names, tuple) else (names,)):
                index, at[name] = divmod(index, self.axes[name][1])
                size *= self.axes[name][1]
            if index and not self.guessing:
                raise KernelError(
                    f"bad device id. At {site}, {self.name} addresses device {given}, "
                    f"but only 0 to {size - 1} exist on that axis of the mesh."
                )
        position = 0
        for name, size in mesh.axes.items():
            position = position * size + at[name]
        return Core(position, at.get(core_axis, self.core.number))

    def do_get_barrier_semaphore(self, step: Step, args: list[Any]) -> list[Any]:
        buffer = self.launch.buffer(BARRIER, _BARRIER)
        return [View.whole(buffer, self.core)]

    def do_dma_start(self, step: Step, args: list[Any]) -> None:
        params, site = step.params, step.site
        source, target = (
            self.view(params["source"], site),
            self.view(params["target"], site),
        )
        received = self.semaphore(params["received"], site)
        sent = params["sent"] and self.semaphore(params["sent"], site)
        if source.nbytes != target.nbytes:
            self.fault(
                f"size mismatch. The copy at {site} reads {source.nbytes:,} bytes from "
                f"`{source}`, but `{target}` holds {target.nbytes:,}."
            )
        if params["device"] is None:
            self.follow(source, target)
        else:
            peer = self.peer(step)
            target, received = target.on(peer), received.on(peer)
        self.emit(Copy(source, target, sent, received, site))

    def do_dma_wait(self, step: Step, args: list[Any]) -> None:
        # A wait takes only a size from its Refs, so their addresses may be anything.
        target = self.view(step.params["target"], step.site, checked=False)
        if step.params["sent"]:  # Another core may have written it.
            self.store(target, None)
        semaphore = self.semaphore(step.params["received"], step.site)
        self.emit(Wait(semaphore, target.nbytes, step.site))

    def do_semaphore_signal(self, step: Step, args: list[Any]) -> None:
        semaphore = self.semaphore(step.params["semaphore"], step.site)
        amount = self.known(step.params["amount"], "size of the signal", step.site)
        if amount < 0:
            raise self.cannot_tell(
                f"The signal at {step.site} is negative", "then timing decides the rest"
            )
        self.emit(Signal(semaphore.on(self.peer(step)), amount, step.site))

    def do_semaphore_wait(self, step: Step, args: list[Any]) -> None:
        semaphore = self.semaphore(step.params["semaphore"], step.site)
        amount = self.known(step.params["amount"], "size of the wait", step.site)
        self.emit(Wait(semaphore, amount, step.site, bool(step.params["takes"])))
