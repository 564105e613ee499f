"""The model's prediction for each published whole-kernel measurement."""

from collections.abc import Callable
from functools import partial

from benchmarks import tpu_kernels as kernels
from common import tpu
from common.tpu.measurements import all_published

FAMILIES = ("regions", "pipeline", "flow_order", "all_reduce", "large_matmul")
#: Cases under 10 cycles are left out: one profiler tick is 1.5 cycles.
CASES = [
    case
    for case, cycles in all_published().items()
    if case.startswith(FAMILIES) and cycles >= 10
]
_MATMULS = {"v1": (1, False, 256), "v4": (4, True, 256), "v5": (4, True, 512)}


def slope(build: Callable[[int], kernels.Case], repeats: int = 32) -> float:
    """The cycles that each further repeat adds, between `repeats` and twice that."""
    few, many = (tpu.simulate(*build(n)).cycles for n in (repeats, 2 * repeats))
    return (many - few) / repeats


def flows_of(name: str) -> list[tuple[int, int]]:
    """The flows that a name such as "0to1_0to2" stands for."""
    return [(int(flow[0]), int(flow[-1])) for flow in name.split("_")]


def predict(case: str) -> float:
    match case.split("/"):
        case "regions", variant, region:
            timeline = tpu.simulate(*kernels.regions(variant))
            return timeline.cycles if region == "kernel" else timeline.regions[region]
        case "pipeline", schedule, tile_rows:
            return slope(partial(kernels.pipeline, schedule, int(tile_rows)), 2)
        case "flow_order", flows:
            return slope(partial(kernels.flow_order, flows_of(flows)))
        case "all_reduce", algorithm, size:
            rows = 2 * int(size.removesuffix("KiB"))
            if algorithm == "ring":
                return slope(partial(kernels.ring, rows))
            offsets = [int(digit) for digit in algorithm.removeprefix("one_shot_")]
            return slope(partial(kernels.one_shot, offsets, rows))
        case "large_matmul", version:
            return tpu.simulate(*kernels.large_matmul(*_MATMULS[version])).cycles
    raise ValueError(f"No kernel is rebuilt for {case!r}.")
