"""The programs and samples on which `fuse` is both benchmarked and tested."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, randn
from torch.nn.functional import silu

from common import fuse

OPERATIONS = """
    add sub mul div pow sqrt rsqrt abs exp sigmoid nn.functional.relu neg sgn log1p
    nn.functional.silu remainder floor_divide ge le gt lt eq ne sum mean max min amax
    amin half bfloat16 float clamp maximum minimum reciprocal rsub bitwise_and
    bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
""".split()  # noqa: SIM905
VIEWS = ["permute", "transpose", "unsqueeze", "squeeze", "select", "narrow", "expand"]


@dataclass(frozen=True)
class Case:
    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def eager(self) -> Any:
        return self.fn(*self.args, **self.kwargs)

    def compiled(self, **options: Any) -> Any:
        """The result under `torch.compile`, which is made to start afresh."""
        torch.compiler.reset()
        return torch.compile(self.fn, **options)(*self.args, **self.kwargs)

    def checked(self, **options: Any) -> fuse.Backend:
        """A new backend, after it has matched eager within the default tolerances."""
        backend = fuse.Backend(**options)
        got = self.compiled(backend=backend)
        torch.testing.assert_close(got, self.eager(), equal_nan=True)
        return backend


def opinfo_samples(dtype: torch.dtype) -> Iterator[Case]:
    """PyTorch's own test inputs for each operation and view that should fuse."""
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if info.name in OPERATIONS + VIEWS and info.supports_dtype(dtype, "cpu"):
            fn = _among_arithmetic(info.op) if info.name in VIEWS else _alone(info.op)
            for sample in info.sample_inputs("cpu", dtype):
                args = (sample.input, *sample.args)
                yield Case(info.full_name, fn, args, sample.kwargs)


def _alone(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: op(*args, **kwargs)


def _among_arithmetic(view: Callable[..., Any]) -> Callable[..., Any]:
    """A view by itself needs no kernel."""
    return lambda x, *args, **kwargs: view(x + 1, *args, **kwargs) * 2


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return silu(gate) * up


def fp8_cast(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), x.abs().max()


def int4_dequantize(
    qweights: Tensor, scales: Tensor, zeros: Tensor, shifts: Tensor
) -> Tensor:
    """From the wi4a16 layout. `shifts` is [28, 24]: each lifts a nibble to the top."""
    pairs, groups = len(qweights), len(scales)
    codes = (qweights.view(pairs, 1, groups, -1).int() << shifts.view(2, 1, 1)) >> 28
    scales, zeros = (t.t().view(pairs, 2, groups, 1) for t in (scales, zeros))
    return ((codes - zeros) * scales).bfloat16().reshape(2 * pairs, -1)


def layers() -> list[Case]:
    """Four parts of a language model, each of which should be one kernel."""
    torch.manual_seed(0)
    qweights = torch.randint(-128, 128, (32, 1024), dtype=torch.int8)
    packed = (qweights, randn(8, 64), randn(8, 64), torch.tensor([28, 24]).int())
    return [
        Case("RMSNorm", rms_norm, (randn(256, 1024), randn(1024))),
        Case("SwiGLU's gate", swiglu, (randn(256, 2048),)),
        Case("FP8 scale and cast", fp8_cast, (randn(256, 1024), torch.tensor(0.005))),
        Case("int4 dequantisation", int4_dequantize, packed),
    ]


def layouts() -> list[Case]:
    """Small programs whose difficulty lies in their strides or their rounding."""
    torch.manual_seed(0)
    a, b, cube = randn(8, 8), randn(8, 8), randn(4, 4, 4)
    programs: dict[str, tuple[Any, ...]] = {
        "a * b + 1": (lambda a, b: a * b + 1, a, b),
        "a.t() + b": (lambda a, b: a.t() + b, randn(24, 40), randn(40, 24)),
        "a + b[:, None]": (lambda a, b: a + b[:, None], randn(24, 40), randn(24)),
        "a[1::2, 3:] * 2": (lambda a: a[1::2, 3:] * 2, randn(24, 40)),
        "a.sum(0)": (lambda a: a.sum(0), randn(24, 40)),
        "a - a.max()": (lambda a: a - a.max(), randn(24, 40)),
        "a[:, None] - a[None, :]": (lambda a: a[:, None] - a[None, :], randn(8)),
        "(a.t() * b).sum(-1)": (lambda a, b: (a.t() * b).sum(-1), a, b),
        "a.permute(1, 2, 0) + b": (lambda a, b: a.permute(1, 2, 0) + b, cube, -cube),
        "a * b.permute(1, 0, 2, 3)": (
            lambda a, b: a * b.permute(1, 0, 2, 3),
            randn(32, 64, 5, 56),
            randn(64, 32, 5, 1),
        ),
        "a // b": (lambda a, b: a // b, torch.arange(8.0), torch.full((8,), 0.1)),
    }
    return [Case(f"`{s}`", fn, tuple(args)) for s, (fn, *args) in programs.items()]
