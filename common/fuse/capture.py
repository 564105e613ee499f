"""From what `torch.compile` captures to graphs of ATen operations with no mutation.

This is the one file that knows the internals of PyTorch's compiler. It borrows
AOTAutograd, the stage that Inductor also starts from, and patches nothing.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

Function = Callable[..., Any]


def functionalize(
    module: GraphModule,
    examples: Sequence[Any],
    run: Callable[[GraphModule, Sequence[Any]], Any],
    note_fallback: Callable[[str, str], None],
) -> Function:
    """A function that acts as `module`, by giving `run` forward and backward graphs.

    AOTAutograd turns an in-place operation into one that makes a new tensor, and copies
    changed inputs back at the end. Where that could be noticed, `module` runs as it is.
    """

    def eager(reason: str) -> Function:
        note_fallback("the whole graph", reason)
        return module.forward

    if _addresses_memory(module):
        return eager("it addresses a tensor's memory directly")
    mutates = False

    def compiler(graph: GraphModule, _: Sequence[Any]) -> Function:
        def boxed(args: list[Any]) -> Any:
            return run(graph, args)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def forward_compiler(graph: GraphModule, inputs: Sequence[Any]) -> Function:
        nonlocal mutates
        described = TracingContext.get().fw_metadata
        mutates = not described or any(i.mutates_data for i in described.input_info)
        return compiler(graph, inputs)

    compiled = aot_autograd(fw_compiler=forward_compiler, bw_compiler=compiler)(
        module, examples
    )
    aliased = "it changes an input, and its inputs share memory"
    if mutates and _share_memory(examples):
        return eager(aliased)

    def guarded(*args: Any) -> Any:
        # Dynamo does not compile again when inputs that were apart come to overlap.
        return (eager(aliased) if mutates and _share_memory(args) else compiled)(*args)

    return guarded


def _addresses_memory(module: GraphModule) -> bool:
    """Whether a result may depend on where in memory a tensor's elements lie."""
    graphs = [m.graph for m in module.modules() if isinstance(m, GraphModule)]
    calls = [n for g in graphs for n in g.nodes if n.op.startswith("call")]
    names = [getattr(node.target, "__name__", str(node.target)) for node in calls]
    return any(name.startswith(("as_strided", "resize_")) for name in names)


def _share_memory(args: Sequence[Any]) -> bool:
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    storages = [x.untyped_storage() for x in tensors if torch._C._has_storage(x)]
    spans = sorted((s.data_ptr(), s.nbytes()) for s in storages if s.nbytes())
    return any(start + n > after for (start, n), (after, _) in pairwise(spans))
