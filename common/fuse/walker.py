"""Running a graph of ATen operations, and deciding which of them share a kernel.

An operation on the whitelist is put off. It runs only when something else needs its
result, and then in one kernel with all that it was itself waiting for. The walk is
repeated at each call, so sizes, strides and offsets are always the real ones.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from common import tpu
from common.fuse import pending, tiling, transfer
from common.fuse.graph import Graph
from common.fuse.kernel import Kernel
from common.fuse.lowering import Lowered, Misfit, lower
from common.fuse.pending import Computed, Pending, View, settled
from common.fuse.tiling import TooBig
from common.fuse.whitelist import VIEWS, Rule, Unsupported, aten


@dataclass(frozen=True)
class Target:
    """What a walk needs from its backend."""

    rules: Sequence[Rule]
    chip: str | None
    depth: int
    kernel_for: Callable[[Graph], Kernel]
    note_fallback: Callable[[str, str], None]


class Walker(torch.fx.Interpreter):
    """One call of a graph. It must be free of mutation, since work is reordered."""

    def __init__(self, module: torch.fx.GraphModule, target: Target) -> None:
        super().__init__(module)
        self.target = target
        self.extra_traceback = False

    def call_function(self, op: Any, args: Any, kwargs: Any) -> Any:
        args = tuple(map(settled, args))
        if op in (aten.view.default, aten._unsafe_view.default):
            op = aten.reshape.default  # Real strides can differ from the traced ones.
        if op is aten.sym_size.int and isinstance(args[0], Pending):
            return args[0].meta.size(args[1])
        if op in VIEWS and isinstance(args[0], Pending):
            if view := pending.view(op, args, kwargs):
                return self.limited(view)
        elif not _is_free(op):
            rules, chip = self.target.rules, self.target.chip
            try:
                return self.limited(pending.computed(op, args, kwargs, rules, chip))
            except Unsupported as reason:
                self.target.note_fallback(str(op), str(reason))
        args, kwargs = self.tensors((args, kwargs))
        return op(*args, **kwargs)

    def output(self, op: Any, args: Any, kwargs: Any) -> Any:
        return self.tensors(args[0])

    def limited(self, value: Pending) -> Pending:
        if value.depth >= self.target.depth:
            self.compute([value])
        return value

    def tensors(self, values: Any) -> Any:
        """`values`, however nested, with a tensor for each that was pending."""
        leaves: list[Any] = []
        map_aggregate(values, leaves.append)
        self.compute([leaf for leaf in leaves if isinstance(leaf, Pending)])
        return map_aggregate(values, settled)

    def compute(self, values: Sequence[Pending]) -> None:
        """Settle each of `values`. The larger ones lead, and take others along."""
        wanted = list(_owners(values))
        for value in sorted(wanted, key=lambda v: (-v.meta.numel(), -v.depth)):
            while value.tensor is None:
                self.attempt(value, wanted)
        for view in values:
            if view.tensor is None:  # On real memory, it aliases as it would in eager.
                self.run_eagerly(view)

    def attempt(self, value: Computed, wanted: Sequence[Computed]) -> None:
        """Settle `value`, or else something that stands in the way of its kernel."""
        try:
            self.launch(self.with_companions(value, wanted))
        except Misfit as misfit:
            self.compute([misfit.value])
        except (TooBig, Unsupported, tpu.KernelError) as reason:
            # Smaller kernels may succeed, and will confine the trouble to its cause.
            inside = (v for v in _ancestors(value) if v is not value)
            reductions = [v for v in inside if isinstance(v, Computed) and v.dims]
            if parts := reductions or value.sources:
                self.compute(parts[:1])
            else:
                self.target.note_fallback(str(value.op), str(reason))
                self.run_eagerly(value)

    def with_companions(self, value: Computed, wanted: Sequence[Computed]) -> Lowered:
        """The graph of `value`, with other results that its operands would serve."""
        lowered, family = lower([value]), _ancestors(value)
        memories = _memories(family)
        # A step on the way to `value` that is still in use would be computed twice.
        in_use = [v for v in _owners(self.env.values()) if v in family]
        for other in dict.fromkeys([*wanted, *in_use]):
            if other is value or other.tensor is not None:
                continue
            if memories & _memories(_ancestors(other)):
                with suppress(Misfit, TooBig):
                    larger = lower([*lowered.results, other])
                    tiling.choose(larger.graph)
                    lowered = larger
        return lowered

    def launch(self, lowered: Lowered) -> None:
        loads = lowered.graph.find("Load")
        arrays = [transfer.gather(lowered.data[n.inputs[0]], n) for n in loads]
        arrays = list(self.target.kernel_for(lowered.graph)(*arrays))
        for result, array in zip(lowered.results, arrays, strict=True):
            result.settle(transfer.to_tensor(array, result.meta))

    def run_eagerly(self, value: Pending) -> None:
        value.settle(value.op(*self.tensors(value.args), **value.kwargs))


def _is_free(op: Any) -> bool:
    """Whether `op` leaves all data alone: a view, or Python's arithmetic on sizes."""
    if isinstance(op, torch._ops.OpOverload):
        return op.is_view or op in VIEWS or op.__name__.startswith("sym_")
    return not isinstance(op, torch._ops.HigherOrderOperator)


def _owners(values: Iterable[Any]) -> Iterator[Computed]:
    """The pending operations that `values` are, or are views of."""
    for value in map(settled, values):
        while isinstance(value, View):
            value = settled(value.args[0])
        if isinstance(value, Computed):
            yield value


def _ancestors(value: Pending) -> dict[Pending, None]:
    """All that `value` waits for, and itself, each after its own sources."""
    found: dict[Pending, None] = {}

    def visit(value: Pending) -> None:
        if value not in found:
            for source in value.sources:
                visit(source)
            found[value] = None

    visit(value)
    return found


def _memories(values: Iterable[Pending]) -> set[int]:
    args = (settled(arg) for value in values for arg in value.args)
    return {x.untyped_storage().data_ptr() for x in args if isinstance(x, torch.Tensor)}
