"""The int4 kernels beside their reference, dense bf16 and PyTorch's own int4 kernel."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks import report
from common import int4, lab

ROUNDS = 3
BATCHES = (1, 2, 16, 256)
# (out, in, group): SmolLM2-135M's attention and MLP, then a large model's attention.
LAYERS = ((576, 576, 64), (1536, 576, 64), (576, 1536, 128), (4096, 4096, 128))

Contender = Callable[[Tensor], Tensor]


def contenders(out: int, width: int, group: int) -> dict[str, Contender]:
    """Four ways to multiply bf16 inputs by the same quantised weight."""
    qweights, scales, zeros = int4.quantize(torch.randn(out, width) * 0.02, group)
    dense = int4.dequantize(qweights, scales, zeros).bfloat16()

    # PyTorch holds codes from 0 to 15, and computes (code - 8) * scale + offset.
    aten = torch.ops.aten
    repacked = aten._convert_weight_to_int4pack_for_cpu(
        int4.unpack(qweights).int() + 8, 1
    )
    scales_and_offsets = torch.stack((scales, -scales * zeros), dim=-1).bfloat16()
    return {
        "`wi4a16`": lambda x: int4.wi4a16(x, qweights, scales, zeros),
        "`ref_wi4a16`": lambda x: int4.ref_wi4a16(x, qweights, scales, zeros),
        "dense bf16": lambda x: torch.nn.functional.linear(x, dense),
        "PyTorch int4": lambda x: aten._weight_int4pack_mm_for_cpu(
            x, repacked, group, scales_and_offsets
        ),
    }


def check_agreement(ways: dict[str, Contender], x: Tensor) -> None:
    """Refuse to time a wrong answer. A few roundings to bf16 stay well under 2%."""
    want = ways["`ref_wi4a16`"](x).float()
    for name, way in ways.items():
        error = (way(x).float() - want).norm() / want.norm()
        if not error < 0.02:
            raise RuntimeError(f"{name} is {error:.1%} away from the reference.")


def microseconds(ways: dict[str, Contender], x: Tensor) -> list[float]:
    """A time for each way. They take turns, so that a busy moment spoils one round."""
    rounds = [
        [lab.median_seconds(partial(way, x), 0.15) for way in ways.values()]
        for _ in range(ROUNDS)
    ]
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]


def headline() -> str:
    """One row through the largest layer, on all threads and on one."""
    out, width, group = LAYERS[-1]
    ways = contenders(out, width, group)
    ways = {name: ways[name] for name in ("`wi4a16`", "`ref_wi4a16`")}
    x = torch.randn(1, width).bfloat16()
    check_agreement(ways, x)
    threads = torch.get_num_threads()
    ours, reference = microseconds(ways, x)
    torch.set_num_threads(1)
    alone, _ = microseconds(ways, x)
    torch.set_num_threads(threads)
    return (
        f"At {out} x {width} and batch 1, `wi4a16` is **{reference / ours:.0f} times** "
        "as fast as `ref_wi4a16`, in a run apart from the table below. "
        f"It takes {ours:,.0f} microseconds on {threads} "
        f"threads and {alone:,.0f} on one, where it unpacks, multiplies and adds "
        f"{out * width / alone / 1e3:.0f} weights a nanosecond."
    )


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for out, width, group in LAYERS:
        ways = contenders(out, width, group)
        for batch in BATCHES:
            x = torch.randn(batch, width).bfloat16()
            check_agreement(ways, x)
            ours, *others = microseconds(ways, x)
            rows.append(
                [f"{out} x {width}", group, batch, f"{ours:,.0f}"]
                + [f"{time:,.0f} ({time / ours:.2f})" for time in others]
            )
    report.write(
        "int4",
        headline(),
        "Microseconds a call. In brackets is each time as a multiple of `wi4a16`'s, so "
        "above 1 `wi4a16` is the faster. The first three shapes are SmolLM2-135M's.",
        report.table(["out x in", "group", "batch", *ways], rows),
        "All four multiply the same bf16 inputs by the same quantised random weight, "
        "and their results are compared before they are timed. `wi4a16` and "
        "`ref_wi4a16` read the wi4a16 layout with f32 scales and zeros, and their "
        "times include the argument checks. Dense bf16 is `linear` on a weight that "
        "was dequantised beforehand. PyTorch int4 is `_weight_int4pack_mm_for_cpu` on "
        "a weight that was repacked beforehand; it needs a group that divides the "
        f"width. Each time is the median of {ROUNDS} rounds, each a median of repeated "
        "calls. One weight is used over and over, so it stays in cache if it fits: a "
        "whole model, read from memory, would be slower at small batches.",
        report.machine("torch", "numba")
        + f" Every kernel was allowed {torch.get_num_threads()} threads.",
    )


if __name__ == "__main__":
    main()
