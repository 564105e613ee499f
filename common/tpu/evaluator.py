"""Following a program's control flow, knowing its scalars and none of its vectors.

A value that is not known is None. That keeps the cost independent of array sizes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.tpu import scalars
from common.tpu.errors import KernelError, Site
from common.tpu.program import Block, Step, Value

#: The most steps, counted over all cores, that we follow for one function.
MAX_OPERATIONS = 2_000_000


@dataclass
class Ledger:
    """What all the evaluators of one function keep together."""

    operations: int = 0
    #: The first branch or loop whose course depends on data that we do not have.
    uncertain: Site | None = None
    #: Mistakes that the checker reports, and that do not stop a simulation.
    faults: list[str] = field(default_factory=list)
    #: What has been worked out about each step, to save doing it on every visit.
    rules: dict[Step, Callable[..., int] | None] = field(default_factory=dict)
    demands: dict[Step, dict[str, float]] = field(default_factory=dict)

    def expect(self, operations: int, site: Site) -> None:
        """Refuse before starting on more operations than are left."""
        if self.operations + operations > MAX_OPERATIONS:
            raise KernelError(
                f"too long to follow. The code at {site} takes this function past "
                f"{MAX_OPERATIONS:,} operations, counted over all cores. Use fewer "
                "repeats, a smaller array or larger blocks."
            )


class Later:
    """An array that is computed only if a branch or an address needs it."""

    def __init__(self, compute: Callable[..., Any], *args: Any) -> None:
        self.compute: Callable[..., Any] | None = compute
        self.args = args
        self.result: Any = None


def now(value: Any) -> Any:
    """`value` itself, computed if it was put off; a Python number if it is a scalar."""
    pending = [value] if isinstance(value, Later) else []
    while pending:  # A loop, since a chain can be deeper than Python's stack.
        last = pending[-1]
        waiting = [a for a in last.args if isinstance(a, Later) and a.compute]
        if waiting:
            pending += waiting
            continue
        pending.pop()
        if last.compute:
            args = [a.result if isinstance(a, Later) else a for a in last.args]
            if all(arg is not None for arg in args):
                last.result = last.compute(*args)
            last.compute = None
    value = value.result if isinstance(value, Later) else value
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value


class Evaluator:
    """Runs blocks. A subclass adds a `do_<kind>` method for each kind it knows."""

    def __init__(self, ledger: Ledger, axes: dict[Any, tuple[int, int]]) -> None:
        self.ledger = ledger
        self.axes = axes  # name: (our index, size)
        self.values: dict[Value, Any] = {}
        self.scopes: tuple[str, ...] = ()
        self.guessing: Site | None = None

    def read(self, value: Value) -> Any:
        return self.values.get(value, value.constant)

    def run(self, block: Block, args: Sequence[Any]) -> list[Any]:
        values, outer = self.values, self.scopes
        values.update(zip(block.inputs, args, strict=True))
        self.ledger.operations += len(block.steps)
        for step in block.steps:
            self.scopes = outer + step.scopes
            results = self.execute(
                step, [values.get(v, v.constant) for v in step.inputs]
            )
            values.update(zip(step.outputs, results or unknown(step), strict=True))
        self.scopes = outer
        return [self.read(value) for value in block.outputs]

    def execute(self, step: Step, args: list[Any]) -> list[Any] | None:
        """The results of a step, or None if nothing is known of them."""
        return getattr(self, "do_" + step.kind, self.compute)(step, args)

    def compute(self, step: Step, args: list[Any]) -> list[Any] | None:
        if any(arg is None for arg in args):
            return None
        if step not in self.ledger.rules:
            self.ledger.rules[step] = scalars.rule(step)
        rule = self.ledger.rules[step]
        if rule and all(isinstance(arg, int) for arg in args):
            return [rule(*args)]
        if step.evaluate is None:
            return None
        results = Later(step.evaluate, *args)
        return [Later(list.__getitem__, results, i) for i in range(len(step.outputs))]

    def jump(self, loops: bool) -> None:
        """Called at each branch, and at the end of each pass of a run-time loop."""

    @contextmanager
    def guess(self, step: Step) -> Iterator[None]:
        """Follow code that may or may not run."""
        self.ledger.uncertain = self.ledger.uncertain or step.site
        before, self.guessing = self.guessing, step.site
        yield
        self.guessing = before

    def do_call(self, step: Step, args: list[Any]) -> list[Any]:
        return self.run(step.bodies[0], args)

    def do_axis_index(self, step: Step, args: list[Any]) -> list[Any]:
        return [self.index_on(step.params["axis_name"])]

    def index_on(self, names: Any) -> int:
        """Our index along one named axis, or along several taken as one."""
        index = 0
        for name in names if isinstance(names, tuple) else (names,):
            here, size = self.axes[name]
            index = index * size + here
        return index

    def do_cond(self, step: Step, args: list[Any]) -> list[Any] | None:
        which = now(args[0])
        if which is None:
            with self.guess(step):
                for branch in step.bodies:
                    self.run(branch, args[1:])
            return None
        branch = step.bodies[which]
        if not branch.steps:
            return self.run(branch, args[1:])
        self.jump(loops=False)
        results = self.run(branch, args[1:])
        self.jump(loops=False)
        return results

    def do_scan(self, step: Step, args: list[Any]) -> list[Any]:
        (body,), length = step.bodies, step.params["length"]
        first, carried = step.params["consts"], step.params["carried"]
        consts, carry = args[:first], args[first : first + carried]
        unroll = step.params["unroll"] or length
        self.ledger.expect(step.least_operations, step.site)
        self.ledger.operations += length
        order = range(length)[:: -1 if step.params["reverse"] else 1]
        for count, i in enumerate(order):
            if count % unroll == 0 and unroll < length:
                self.jump(loops=True)
            rows = [Later(lambda xs, i: xs[i], xs, i) for xs in args[first + carried :]]
            carry = self.run(body, consts + carry + rows)[:carried]
        if unroll < length:
            self.jump(loops=False)
        return carry + unknown(step)[carried:]

    def do_while(self, step: Step, args: list[Any]) -> list[Any] | None:
        test, body = step.bodies
        first = step.params["cond_nconsts"]
        last = first + step.params["body_nconsts"]
        carry = args[last:]
        while again := now(self.run(test, args[:first] + carry)[0]):
            self.ledger.operations += 1
            self.ledger.expect(0, step.site)
            self.jump(loops=True)
            carry = self.run(body, args[first:last] + carry)
        if again is None:
            with self.guess(step):
                self.run(body, args[first:last] + unknown(step))
            return None
        self.jump(loops=False)
        return carry


def cannot_follow(step: Step) -> KernelError:
    return KernelError(
        f"cannot follow the `{step.kind}` at {step.site}, which hides a kernel or its "
        "Refs. `tpu.run(..., check=False)` goes ahead unchecked."
    )


def unknown(step: Step) -> list[Any]:
    return [None] * len(step.outputs)
