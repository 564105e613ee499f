"""On an NVIDIA GPU: int4 beside dense bf16 and PyTorch's int4, and FP8 beside bf16."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import report
from common import fp8, int4, lab
from common.fp8.matmul import has_fp8_units

GROUP = 128
INT4_LAYERS = ((4096, 4096), (8192, 8192), (28672, 8192))  # (out, in)
INT4_BATCHES = (1, 4, 16, 64, 256, 1024)
FP8_WIDTHS = (4096, 8192)
FP8_BATCH = 8192
COLD_BYTES = 512 * 2**20  # Several times any GPU's L2 cache.

# Roundings to bf16 make errors near 0.3%, and to FP8 near 6%.
INT4_TOLERANCE, FP8_TOLERANCE = 0.01, 0.1


@dataclass(frozen=True)
class Contender:
    """`multiply(x, *weight)` is the product."""

    multiply: Callable[..., Tensor]
    weight: Sequence[Tensor]


def obstacle() -> str | None:
    """Why this machine cannot run the benchmark, if it cannot."""
    if not torch.cuda.is_available() or torch.version.hip:
        return "PyTorch finds no NVIDIA GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"a {torch.cuda.get_device_name()} is older than compute capability 8.0"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None


def checked_error(name: str, got: Tensor, want: Tensor, tolerance: float) -> float:
    """The relative error of `got`. A wrong answer is not worth timing."""
    error = float((got.float() - want).norm() / want.norm())
    if not error < tolerance:
        raise RuntimeError(f"{name} is {error:.1%} away from the reference.")
    return error


def seconds_in_graph(run: Callable[[], object]) -> float:
    """The GPU's own time: Python is left out by replaying a recording of `run`."""
    from triton.testing import do_bench_cudagraph

    torch.cuda.synchronize()  # It works on another stream, which would not wait.
    return do_bench_cudagraph(run, rep=50, return_mode="median") / 1e3


def seconds_from_python(run: Callable[[], object]) -> float:
    """The time from calling `run` until the GPU has finished."""

    def finished() -> None:
        run()
        torch.cuda.synchronize()

    return lab.median_seconds(finished)


def pytorch_int4(packed: Sequence[Tensor], device: torch.device) -> Contender:
    """It computes `(code - 8) * scale + offset`, with the even column's code high."""
    qweights, scales, zeros = packed
    codes = (int4.unpack(qweights) + 8).to(device, torch.uint8)
    tiled = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    levels = torch.stack((scales, -scales * zeros), dim=-1).to(device, torch.bfloat16)
    return Contender(
        lambda x, tiled, levels: torch._weight_int4pack_mm(x, tiled, GROUP, levels),
        [tiled, levels],
    )


def cold_microseconds(contender: Contender, x: Tensor) -> list[float]:
    """A call's time in a graph and from Python, on a weight that is not in cache."""
    count = math.ceil(COLD_BYTES / sum(tensor.nbytes for tensor in contender.weight))
    copies = [[tensor.clone() for tensor in contender.weight] for _ in range(count)]

    def run() -> None:
        for weight in copies:
            contender.multiply(x, *weight)

    clocks = seconds_in_graph, seconds_from_python
    return [1e6 * clock(run) / count for clock in clocks]


def compared(ours: float, *others: float) -> list[str]:
    return [f"{ours:,.1f}", *(f"{time:,.1f} ({time / ours:.2f})" for time in others)]


@torch.no_grad()
def int4_paragraphs(device: torch.device) -> list[str]:
    in_graph, from_python, worst = [], [], 0.0
    for out, width in INT4_LAYERS:
        packed = int4.quantize(torch.randn(out, width) * 0.02, GROUP)
        weight = int4.dequantize(*packed).to(device)
        contenders = {
            "`wi4a16`": Contender(int4.wi4a16, [t.to(device) for t in packed]),
            "dense bf16": Contender(nn.functional.linear, [weight.bfloat16()]),
            "PyTorch int4": pytorch_int4(packed, device),
        }
        for batch in INT4_BATCHES:
            x = torch.randn(batch, width, device=device).bfloat16()
            want, times = x.float() @ weight.T, []
            for name, each in contenders.items():
                got, what = each.multiply(x, *each.weight), f"{name} at batch {batch}"
                worst = max(worst, checked_error(what, got, want, INT4_TOLERANCE))
                times.append(cold_microseconds(each, x))
            graph_times, python_times = zip(*times, strict=True)
            in_graph.append([f"{out} x {width}", batch, *compared(*graph_times)])
            from_python.append([f"{out} x {width}", batch, *compared(*python_times)])
    header = ["out x in", "batch", *contenders]
    return [
        "Microseconds a call, replayed from a CUDA graph. In brackets is each time as "
        "a multiple of `wi4a16`'s, so above 1 `wi4a16` is the faster.",
        report.table(header, in_graph),
        "The same calls made from Python, which adds the cost of launching them.",
        report.table(header, from_python),
        "All three multiply the same bf16 inputs by the same random weight, quantised "
        f"in groups of {GROUP}. Each result was checked against f32 first, and the "
        f"worst was {worst:.2%} away. `wi4a16` reads f32 scales and zeros. PyTorch "
        "int4 is `_weight_int4pack_mm`, with bf16 ones and a weight repacked "
        f"beforehand. Calls rotate through {COLD_BYTES / 2**20:,.0f} MiB of copies of "
        "the weight, so that none is in cache. Times are medians.",
    ]


def training_step(layer: nn.Linear, x: Tensor, g: Tensor) -> list[Tensor]:
    """The output, and the gradients of the input and of the weight."""
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y, (x, layer.weight), g)]


def fp8_paragraphs(device: torch.device) -> list[str]:
    if not has_fp8_units(device):
        return ["This GPU cannot multiply in FP8, so `fp8.Linear` was not timed."]
    rows = []
    for width in FP8_WIDTHS:
        plain = nn.Linear(width, width, False, device, torch.bfloat16)
        ours = fp8.Linear(width, width, False, device, torch.bfloat16)
        ours.weight = plain.weight
        x, g = (torch.randn(FP8_BATCH, width, device=device).bfloat16() for _ in "xg")
        x.requires_grad_()
        training_step(ours, x, g)  # Delayed scaling needs a history.
        results = (training_step(layer, x, g) for layer in (ours, plain))
        for got, want in zip(*results, strict=True):
            checked_error("fp8.Linear", got, want.float(), FP8_TOLERANCE)
        for passes, step in [
            ("forward", torch.no_grad()(lambda layer, x, g: layer(x))),
            ("both", training_step),
        ]:
            runs = (partial(step, layer, x, g) for layer in (ours, plain))
            times = (1e6 * seconds_from_python(run) for run in runs)
            rows.append([f"{width} x {width}", passes, *compared(*times)])
    return [
        f"Microseconds for {FP8_BATCH:,} rows through `fp8.Linear` and a bf16 "
        "`nn.Linear`, from Python, with every cast included. Their outputs and "
        f"gradients were first checked to agree within {FP8_TOLERANCE:.0%}.",
        report.table(["out x in", "passes", "FP8", "bf16"], rows),
    ]


def main() -> None:
    if reason := obstacle():
        print(f"The GPU benchmark was skipped, because {reason}.")
        return
    torch.manual_seed(0)
    device = torch.device("cuda")
    report.write(
        "gpu",
        *int4_paragraphs(device),
        *fp8_paragraphs(device),
        report.machine("torch", "triton")
        + f" The GPU was an {torch.cuda.get_device_name()}.",
    )


if __name__ == "__main__":
    main()
