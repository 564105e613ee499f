"""The fused FP8 cast beside eager PyTorch, `torch.compile` and the memory roof."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks import report
from common import fp8, lab

ROUNDS = 5
SHAPES = ((4096, 4096), (4099, 4093), (3, 1021, 2053), (1000,))
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
HISTORY_LEN = 1024
MAX = fp8.E4M3.max

Contender = Callable[[Tensor], object]


def cast_and_amax(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    data = (x.float() / scale).clamp(-MAX, MAX).to(fp8.E4M3.dtype)
    return data, x.abs().max().float()


def delayed_step(x: Tensor, scale: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """Delayed scaling in plain PyTorch, with no check of any argument or value."""
    snapshot = scale.clone()
    data, amax = cast_and_amax(x, snapshot)
    history.copy_(torch.cat([history[1:], amax[None]]))
    scale.copy_(history.max() / MAX)
    return data, snapshot


def contenders(x: Tensor) -> dict[str, Contender]:
    """Three delayed casts, after checking that they give `x` the same codes."""
    torch.compiler.reset()
    recipe = fp8.DelayedScaling(fp8.E4M3, HISTORY_LEN)
    want = recipe(x).data.view(torch.uint8)
    ways: dict[str, Contender] = {"ours": recipe}
    steps = {"eager": delayed_step, "compiled": torch.compile(delayed_step)}
    for name, step in steps.items():
        way = ways[name] = partial(step, scale=recipe.scale, history=recipe.history)
        if not torch.equal(way(x)[0].view(torch.uint8), want):
            raise RuntimeError(f"The {name} cast gives other codes than the library's.")
    return ways


def bytes_alone(x: Tensor) -> Contender:
    """A copy that reads and writes as many bytes in all as the fused cast does."""
    moved = x.nbytes + x.numel()
    source, target = torch.ones(2, moved // 2 // 4).unbind()
    return lambda _: target.copy_(source)


def microseconds(ways: dict[str, Contender], x: Tensor) -> list[float]:
    """The best time of each way. They take turns, so a busy moment spoils one round."""
    rounds = [
        [lab.median_seconds(partial(way, x), 0.1) for way in ways.values()]
        for _ in range(ROUNDS)
    ]
    return [1e6 * min(times) for times in zip(*rounds, strict=True)]


def against_peers() -> str:
    rows = []
    for shape in SHAPES:
        for name, dtype in DTYPES.items():
            x = torch.randn(shape).to(dtype)
            ours, *others = microseconds(contenders(x) | {"roof": bytes_alone(x)}, x)
            rows.append(
                [" x ".join(map(str, shape)), name, f"{ours:,.0f}"]
                + [f"{time:,.0f} ({time / ours:.2f})" for time in others]
            )
    header = ["shape", "input", "`DelayedScaling`", "eager", "`torch.compile`", "roof"]
    return report.table(header, rows)


def between_recipes() -> str:
    recipes: dict[str, Contender] = {
        "delayed": fp8.DelayedScaling(fp8.E4M3, HISTORY_LEN),
        "current": fp8.CurrentScaling(fp8.E4M3),
        "1 x 128": fp8.BlockScaling(fp8.E4M3, (1, 128)),
        "128 x 128": fp8.BlockScaling(fp8.E4M3, (128, 128)),
        "MXFP8": fp8.MXScaling(fp8.E4M3),
    }
    rows = []
    for name, dtype in DTYPES.items():
        times = microseconds(recipes, torch.randn(SHAPES[0]).to(dtype))
        rows.append([name, *(f"{time:,.0f}" for time in times)])
    return report.table(["input", *recipes], rows)


def main() -> None:
    torch.manual_seed(0)
    report.write(
        "fp8",
        "Microseconds for one call of delayed scaling to E4M3: the cast, the amax and "
        f"the update of a history of {HISTORY_LEN:,}. In brackets is each time as a "
        "multiple of `DelayedScaling`'s, so above 1 `DelayedScaling` is the faster.",
        against_peers(),
        "Eager is the same recipe in plain PyTorch with no checks, and `torch.compile` "
        "is that function compiled for each shape. All three allocate their output, "
        "and their codes are compared before they are timed. The roof is a `copy_` "
        "between existing tensors that moves as many bytes as one fused pass: 5 a "
        "value for f32, and 3 for bf16. One input is used over and over, so it stays "
        f"in cache if it fits. Each time is the best of {ROUNDS} rounds, each a median "
        "of repeated calls.",
        "Microseconds for each of the library's recipes, at {} x {}:".format(
            *SHAPES[0]
        ),
        between_recipes(),
        report.machine("torch", "numba")
        + f" Every kernel was allowed {torch.get_num_threads()} threads.",
    )


if __name__ == "__main__":
    main()
