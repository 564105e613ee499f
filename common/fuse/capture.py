"""From what `torch.compile` captures to graphs of ATen operations with no mutation.

This is the one file that knows the internals of PyTorch's compiler. It borrows
AOTAutograd, the stage that Inductor also starts from, and patches nothing.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.autograd.forward_ad import unpack_dual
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
    changed inputs back at the end. Where that could be noticed, or AOTAutograd would
    lose something, `module` runs as it is.
    """

    def eager(reason: str) -> Function:
        note_fallback("the whole graph", reason)
        return module.forward

    mutates, addresses = False, _addresses_memory(module)

    def compiler(graph: GraphModule, _: Sequence[Any]) -> Function:
        return make_boxed_func(lambda *args: run(graph, args))

    def forward_compiler(graph: GraphModule, inputs: Sequence[Any]) -> Function:
        nonlocal mutates, addresses
        described = TracingContext.get().fw_metadata
        mutates = not described or any(i.mutates_data for i in described.input_info)
        # `fill_diagonal_`, for one, turns out to hold the offset that it was traced at.
        addresses |= _addresses_memory(graph)
        return compiler(graph, inputs)

    trace = aot_autograd(fw_compiler=forward_compiler, bw_compiler=compiler)
    try:
        compiled = _once_differentiable(trace(module, examples))
    except TorchDynamoException:
        raise  # This is how Dynamo is told to start again.
    except Exception as error:
        summary = str(error).partition("\n")[0]
        return eager(f"AOTAutograd cannot trace it: {summary}")

    def choose(args: Sequence[Any]) -> Function:
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        if mutates and _share_memory(tensors):
            return eager("it changes an input, and its inputs share memory")
        if addresses:
            return eager("it addresses a tensor's memory directly")
        if any(unpack_dual(x).tangent is not None for x in tensors):
            return eager("an input carries a forward-mode derivative")
        return compiled

    if choose(examples) is not compiled:
        return module.forward
    # Dynamo does not compile again when, say, inputs that were apart come to overlap.
    return lambda *args: choose(args)(*args)


def _once_differentiable(compiled: Function) -> Function:
    """AOTAutograd has no second derivatives, and may silently take them for zero."""

    def refuse(_: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A compiled function cannot be differentiated twice. Leave out "
                "create_graph=True, or call the function without torch.compile."
            )

    def call(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return compiled(*args)
        earlier = _last_steps(args)
        results = compiled(*args)
        for step in _last_steps([*results, *args]) - earlier:
            step.register_prehook(refuse)
        return results

    return call


def _last_steps(values: Sequence[Any]) -> set[Any]:
    """The nodes at which a backward pass from any of `values` would begin."""
    return {x.grad_fn for x in values if isinstance(x, torch.Tensor) and x.grad_fn}


def _addresses_memory(module: GraphModule) -> bool:
    """Whether a result may depend on where in memory a tensor's elements lie."""
    graphs = [m.graph for m in module.modules() if isinstance(m, GraphModule)]
    calls = [n for g in graphs for n in g.nodes if n.op.startswith("call")]
    names = [getattr(node.target, "__name__", str(node.target)) for node in calls]
    return any(name.startswith(("as_strided", "resize_")) for name in names)


def _share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    storages = [x.untyped_storage() for x in tensors if torch._C._has_storage(x)]
    spans = sorted((s.data_ptr(), s.nbytes()) for s in storages if s.nbytes())
    return any(start + n > after for (start, n), (after, _) in pairwise(spans))
