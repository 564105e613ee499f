"""The int4 kernel beside PyTorch's and onnxruntime's, with the cache hot and cold."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from benchmarks import report
from benchmarks.int4_peers import REFERENCE, WAYS, Packed, Way, random_weight
from common import cpu, int4, lab
from common.cpu import vectors

ROUNDS = 3
BATCHES = (1, 4, 16, 128, 1024)
COLD_BYTES = 2**28
# (out, in, group): three layers of SmolLM2-135M, then two of a large Llama.
LAYERS = (
    (576, 576, 64),
    (1536, 576, 64),
    (576, 1536, 128),
    (4096, 4096, 128),
    (4096, 11008, 128),
)
LINEAR, INT8, RAW, PYTORCH, ORT, ORT_INT8 = WAYS


@dataclass(frozen=True)
class Case:
    out: int
    width: int
    nbytes: int
    batch: int
    cache: str
    microseconds: dict[str, float]


def seconds(products: Iterator[Callable[[Any], Any]], x: Any) -> float:
    """The median time of a call, taking the products in turn."""
    time.sleep(0.05)  # The last peer's threads spin for a while before they sleep.
    return lab.median_seconds(lambda: next(products)(x), 0.06)


def error(way: Way, packed: Packed, group: int, x: Tensor) -> float:
    """The relative error against float64. Refuse to time a wrong answer."""
    want = x.double() @ int4.dequantize(*packed).double().T
    got = torch.as_tensor(way.build(packed, group)(way.prepare(x)))
    distance = float((got - want).norm() / want.norm())
    if not distance < 0.02:
        raise RuntimeError(f"{way} is {distance:.1%} away from float64.")
    return distance


def measure(out: int, width: int, group: int) -> list[Case]:
    weights = [random_weight(out, width, group)]
    nbytes = sum(tensor.nbytes for tensor in weights[0])
    weights += [random_weight(out, width, group) for _ in range(COLD_BYTES // nbytes)]
    hot, cold = {}, {}
    for name, way in WAYS.items():
        error(way, weights[0], group, torch.randn(5, width))
        built = [way.build(packed, group) for packed in weights]
        for product in built:  # A first call may set things up.
            product(way.prepare(torch.randn(1, width)))
        hot[name], cold[name] = itertools.repeat(built[0]), itertools.cycle(built)

    cases = []
    for batch, cache in itertools.product(BATCHES, ("hot", "cold")):
        x = torch.randn(batch, width)
        times: dict[str, list[float]] = {name: [] for name in WAYS}
        # They take turns, so that a busy moment spoils one round.
        for _, (name, way) in itertools.product(range(ROUNDS), WAYS.items()):
            products = hot[name] if cache == "hot" else cold[name]
            times[name].append(1e6 * seconds(products, way.prepare(x)))
        medians = {name: statistics.median(each) for name, each in times.items()}
        cases.append(Case(out, width, nbytes, batch, cache, medians))
    return cases


@numba.njit
def read_lines(lines: np.ndarray) -> None:
    """Read every cache line, prefetching as the kernel does."""
    sums = vectors.zeros((1, 16), np.int32)
    for line in range(len(lines)):
        vectors.prefetch(lines.ctypes.data + 64 * line + 4096)
        sums += vectors.load(lines, (line, 0), (1, 16))
    vectors.store(lines, (0, 0), sums)


@numba.njit(parallel=True)
def read_all(memory: np.ndarray) -> None:
    for part in numba.prange(len(memory)):
        read_lines(memory[part])


def bandwidth() -> float:
    """Bytes a second from memory: the best of two ways to read it."""
    memory = torch.ones(torch.get_num_threads(), COLD_BYTES // 64, 16)
    readers = memory.sum, lambda: read_all(memory.view(torch.int32).numpy())
    return memory.nbytes / min(map(lab.median_seconds, readers * ROUNDS))


def summary(cases: list[Case], bytes_a_second: float) -> str:
    def row(ours: str, peer: str, chosen: list[Case], note: str = "") -> list[str]:
        gains = [case.microseconds[peer] / case.microseconds[ours] for case in chosen]
        large = [g for g, case in zip(gains, chosen, strict=True) if case.out >= 4096]
        figures = statistics.geometric_mean(gains), min(gains), min(large)
        return [f"{ours} against {peer}{note}", *(f"{gain:.2f}" for gain in figures)]

    batched = [case for case in cases if case.batch >= 16]
    rows = [row(LINEAR, peer, cases) for peer in (PYTORCH, ORT, ORT_INT8)]
    rows += [row(INT8, ORT_INT8, batched, ", from batch 16"), row(RAW, PYTORCH, cases)]
    shares = ", ".join(
        f"{case.nbytes / case.microseconds[LINEAR] * 1e6 / bytes_a_second:.0%}"
        for case in cases
        if (case.batch, case.cache) == (1, "cold")
    )
    header = ["times as fast", "geometric mean", "least", "least on a Llama layer"]
    return (
        f"{report.table(header, rows)}\n\n"
        f"Memory can be read at {bytes_a_second / 1e9:.0f} GB/s. With one row and a "
        f"cold cache, `Linear` reads the five weights below at {shares} of that."
    )


def errors() -> str:
    qweights, scales, zeros = int4.quantize(torch.randn(4096, 4096))
    packed, x = (qweights, scales, zeros.round()), torch.randn(16, 4096)
    row = [f"{error(way, packed, 128, x):.1e}" for way in WAYS.values()]
    return report.table(["", *WAYS], [["error against float64", *row]])


def gain_over_reference() -> float:
    packed, x = random_weight(4096, 4096, 128), torch.randn(1, 4096)
    ours, reference = (
        seconds(itertools.repeat(way.build(packed, 128)), x)
        for way in (WAYS[RAW], REFERENCE)
    )
    return reference / ours


def main() -> None:
    torch.manual_seed(0)
    at_first = gain_over_reference()
    cases = [case for layer in LAYERS for case in measure(*layer)]
    rows = [
        [f"{case.out} x {case.width}", case.batch, case.cache]
        + [f"{time:,.0f}" for time in case.microseconds.values()]
        for case in cases
    ]
    report.write(
        "int4",
        summary(cases, bandwidth()),
        errors(),
        "That is the error's norm over the result's, at 4096 x 4096. With one row, "
        f"`wi4a16` is {at_first:.0f} times as fast there as `ref_wi4a16` in a new "
        f"process, and {gain_over_reference():.0f} times after all the other cases. "
        "The reference's time depends on whether its weight needs fresh memory from "
        "the operating system.",
        "PyTorch is `_weight_int4pack_mm_for_cpu`, with the bf16 inputs that it is "
        "fastest on. The rest take f32. ORT is onnxruntime's `MatMulNBits`, and int8 "
        "is its `accuracy_level=4`. All but `wi4a16` rearrange the weight beforehand. "
        "Each is called from Python, and ours include their argument checks and their "
        "rounding of the inputs. The first three shapes are SmolLM2-135M's and the "
        "others a large Llama's, in groups of 128, or of 64 where the width is 576. "
        f"Hot calls use one weight, and cold ones go through {COLD_BYTES >> 20} MiB of "
        f"them. Each time is the median of {ROUNDS} rounds of repeated calls.",
        "```{dropdown} Microseconds for every case\n"
        + report.table(["out x in", "batch", "cache", *WAYS], rows)
        + "\n```",
        report.machine("torch", "numba", "onnxruntime")
        + f" Every kernel was allowed {torch.get_num_threads()} threads, and ours took "
        f"its `{cpu.PATH}` path.",
    )


if __name__ == "__main__":
    main()
