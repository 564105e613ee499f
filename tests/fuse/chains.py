"""Random programs of views and operations, on which eager's result is exact.

Every step is correctly rounded, and a sum is taken only of small whole numbers. So a
compiled program must equal eager bit for bit, and no tolerance can hide a fault.
"""

import random
from contextlib import suppress

import torch

SIDES = (1, 2, 3, 3, 4, 4, 9, 17, 130)
TYPES = ("float32",) * 5 + ("bfloat16", "float16", "int32", "int8", "uint8")
SPECIAL = (float("nan"), float("inf"), -float("inf"), -0.0, 0.1, 1e4, -1e-4)
NUMBERS = (2, -3, 0, 0.1, -2.5, 300, 1e-3, True)

VIEWS = (
    *("{a}.permute({order})", "{a}.transpose({d}, {e})", "{a}.unsqueeze({d})"),
    *("{a}.squeeze()", "{a}.select({d}, -1)", "{a}[1:]", "{a}[..., 1::2]"),
    *("{a}[:, ::3]", "{a}.expand(3, *{a}.shape)", "{a}.flatten()", "{a}.diagonal()"),
    *("{a}.unflatten({d}, (2, -1))", "{a}.chunk(2, {d})[-1]", "{a}.contiguous()"),
    "{a}.narrow({d}, 0, 1).expand_as({a})",
)
ARITHMETIC = (
    *(f"{{a}} {op} {{b}}" for op in (*"+-*+-*/%&|^", "//")),
    *(f"{{a}} {op} {{n}}" for op in (*"+-*/%&", "//")),
    *(f"({{a}} {op} {{b}}).float()" for op in (">=", "<=", ">", "<", "==", "!=")),
    *("({a} * 1) << ({b} * 1)", "({a} * 1) >> 4"),  # Dynamo cannot shift a bool.
    *("{n} - {a}", "{n} / {a}", "{a} > {n}", "-{a}", "{a}.abs()", "{a}.relu()"),
    *("{a}.sgn()", "{a} ** 2", "{a}.clamp(-2, 3.3)", "{a}.maximum({b})"),
    *("{a}.to(torch.{dtype})", "{a}.to(torch.float8_e4m3fn).float()"),
    *("{a}.to(torch.float8_e5m2).bfloat16()", "{a}.unsqueeze({d}) - {a}.unsqueeze(0)"),
    *("{a}.flip({d})", "{a}.add_({b} * 2)", "{a}[1:].mul_(2)"),
)
REDUCTIONS = (
    *("{a}.sum({d}, keepdim={keep})", "{a}.sum(({d}, {e}), keepdim={keep})"),
    *("{a}.sum()", "{a}.mean({d}, keepdim={keep})", "{a}.amax({d}, keepdim={keep})"),
    *("{a}.max()", "{a}.min()", "{a} - {a}.sum({d}, keepdim=True)"),
)


def chain(seed):
    """The source of a function `program`, which takes `inputs(seed)`."""
    rng = random.Random(seed)
    values = dict(zip("xyz", inputs(seed), strict=True))
    lines, length = [], rng.randint(3, 10)
    while len(lines) < length:
        step, operand = _step(rng, values)
        if ("sum" in step or "mean" in step) and not _sums_exactly(operand):
            continue
        with suppress(RuntimeError, IndexError, TypeError):  # Eager refuses it.
            result = eval(step, {"torch": torch}, values)
            if result.numel() < 200_000 and result.dim() <= 5:
                values[name := f"t{len(lines)}"] = result
                lines.append(f"    {name} = {step}\n")
    results = [name, *rng.sample(list(values), rng.randint(0, 3))]
    return f"def program(x, y, z):\n{''.join(lines)}    return {', '.join(results)},\n"


def inputs(seed):
    """Three tensors that broadcast together, each with a layout of its own."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice(SIDES) for _ in range(rng.choice((0, 1, 2, 2, 2, 3, 3, 4)))]
    while torch.Size(shape).numel() > 40_000:
        shape.remove(max(shape))
    tensors = []
    for _ in "xyz":
        size = [n if rng.random() < 0.8 else 1 for n in shape]
        order = rng.sample(range(len(size)), len(size))
        steps = [rng.choice((1, 1, 2)) for _ in size]
        room = [size[d] * step + 1 for d, step in zip(order, steps, strict=True)]
        memory = torch.randint(-4, 5, room, generator=generator).float()
        dtype = getattr(torch, rng.choice(TYPES))
        if dtype.is_floating_point and rng.random() < 0.3:
            memory = memory * torch.rand(room, generator=generator)
            for value in SPECIAL:
                memory[torch.rand(room, generator=generator) < 0.01] = value
        part = memory.to(dtype)[tuple(slice(1, None, step) for step in steps)]
        tensors.append(part.permute([order.index(d) for d in range(len(size))]))
    return tensors


def _step(rng, values):
    a = rng.choice(list(values)[-2:] if rng.random() < 0.7 else list(values))
    rank = values[a].dim()
    step = rng.choice(rng.choice((VIEWS, ARITHMETIC, ARITHMETIC, REDUCTIONS))).format(
        a=a,
        b=rng.choice(list(values)),
        n=rng.choice(NUMBERS),
        d=rng.randint(-rank, max(rank - 1, 0)),
        e=rng.randint(0, rank),
        order=rng.sample(range(rank), rank),
        keep=rng.random() < 0.5,
        dtype=rng.choice(TYPES[:-3]),
    )
    return step, values[a]


def _sums_exactly(x):
    limit = 2**24 if x.itemsize == 4 else 256
    return bool((x.double() % 1 == 0).all() and x.double().abs().sum() < limit)
