"""The object that `torch.compile` is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from common import tpu
from common.fuse import capture, dump
from common.fuse.emitter import emit
from common.fuse.graph import Graph
from common.fuse.kernel import Kernel
from common.fuse.walker import Target, Walker
from common.fuse.whitelist import WHITELIST, Rule, Unsupported, generation

_DEEPEST = 64  # Lowering recurses along a chain, and must stay within Python's stack.


@dataclass(frozen=True)
class Fallback:
    """Something that ran in eager PyTorch, and why."""

    op: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op}: {self.reason}"


class Backend:
    """A backend for ``torch.compile`` that fuses operations into Pallas TPU kernels.

    Whatever `rules` do not admit on `chip` runs in eager. With ``chip=None`` no rule is
    held back for its ``since``, and kernels are checked and timed as on a v5e. With
    `dump_dir`, each kernel is saved there in a new folder, with a benchmark. `depth`
    is the longest chain of operations in one kernel, so ``depth=1`` turns fusion off.

    Results are eager's, and so are the roundings between operations, but for three
    things. A sum adds in another order, so in f32 allow it 1e-5 of the sum of its
    terms' magnitudes. Functions such as ``exp`` may differ in their last bits. And
    XLA's arithmetic differs at zero: a zero may have the other sign, and a value that
    falls below 1.2e-38 inside a kernel becomes zero, as it does in eager after
    ``torch.set_flush_denormal(True)``.

    A backward pass with ``create_graph=True`` raises, since ``torch.compile`` has no
    second derivatives.
    """

    def __init__(
        self,
        chip: str | None = "v5e",
        dump_dir: str | PathLike[str] | None = None,
        rules: Iterable[Rule] = WHITELIST,
        depth: int = _DEEPEST,
    ) -> None:
        if chip is not None:
            generation(chip)
        rules = tuple(rules)
        if not all(isinstance(rule, Rule) for rule in rules):
            raise ValueError("rules must hold only `fuse.Rule`s.")
        if depth not in range(1, _DEEPEST + 1):
            raise ValueError(f"depth is {depth!r}, but must be from 1 to {_DEEPEST}.")
        self._target = Target(rules, chip, depth, self._kernel_for, self._note_fallback)
        self._dump_dir = None if dump_dir is None else Path(dump_dir).absolute()
        if self._dump_dir and self._dump_dir.exists() and not self._dump_dir.is_dir():
            raise ValueError(f"dump_dir is {str(dump_dir)!r}, which is not a folder.")
        #: Each distinct `Kernel`, in the order of first use.
        self.kernels: list[Kernel] = []
        #: Each distinct `Fallback`. Views move no data, and are not listed.
        self.fallbacks: list[Fallback] = []
        self._by_source: dict[str, Kernel | str] = {}

    def __call__(
        self, module: torch.fx.GraphModule, examples: Sequence[Any]
    ) -> Callable[..., Any]:
        return capture.functionalize(module, examples, self._run, self._note_fallback)

    def _run(self, module: torch.fx.GraphModule, args: Sequence[Any]) -> Any:
        return Walker(module, self._target).run(*args)

    def _kernel_for(self, graph: Graph) -> Kernel:
        if (source := emit(graph)) not in self._by_source:
            self._by_source[source] = self._build(graph, source)
        if isinstance(found := self._by_source[source], str):
            raise Unsupported(found)
        return found

    def _build(self, graph: Graph, source: str) -> Kernel | str:
        """A new kernel, or the reason why there can be none."""
        try:
            kernel = Kernel(graph, self._target.chip or "v5e", source)
        except tpu.KernelError as error:
            return str(error)
        if self._dump_dir:
            dump.save(kernel, self._dump_dir)
        self.kernels.append(kernel)
        return kernel

    def _note_fallback(self, op: str, reason: str) -> None:
        if (fallback := Fallback(op, reason)) not in self.fallbacks:
            self.fallbacks.append(fallback)
