"""The wi4a16 format again, in NumPy and float64, sharing no code with the library."""

from dataclasses import dataclass

import numpy as np
import torch

# What each nibble means, by its unsigned value.
NIBBLES = np.array([0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1])


def codes_of(qweights):
    high, low = np.divmod(qweights.numpy().view(np.uint8), 16)
    codes = np.empty((2 * len(low), low.shape[1]), np.int64)
    codes[0::2], codes[1::2] = NIBBLES[low], NIBBLES[high]
    return codes


def weight_of(qweights, scales, zeros, group):
    g = np.arange(qweights.shape[1]) // group
    scales, zeros = scales.double().numpy(), zeros.double().numpy()
    return scales[g].T * (codes_of(qweights) - zeros[g].T)


@dataclass
class Layer:
    """Random bytes, scales of either sign and fractional zero points."""

    out: int = 38
    width: int = 200
    group: int = 64
    seed: int = 0

    def __post_init__(self):
        self.rng = torch.Generator().manual_seed(self.seed)
        self.qweights = torch.randint(
            -128, 128, (self.out // 2, self.width), generator=self.rng
        ).to(torch.int8)
        groups = len(range(0, self.width, self.group))
        self.scales = 0.02 * torch.randn(groups, self.out, generator=self.rng)
        self.zeros = 3 * torch.randn(groups, self.out, generator=self.rng)

    @property
    def packed(self):
        return self.qweights, self.scales, self.zeros

    def inputs(self, *batch, dtype=torch.float32):
        return torch.randn((*batch, self.width), generator=self.rng).to(dtype)

    def assert_product(self, got, inputs, bits=16, bias=None):
        """`got` is the true product, but for f32 sums and one rounding to its dtype.

        Unless `bits` is None, the inputs may also have been rounded to that many.
        """
        x, weight = inputs.double().numpy(), weight_of(*self.packed, self.group)
        want = x @ weight.T + (0 if bias is None else bias.double().numpy())
        assert got.dtype == inputs.dtype
        assert got.shape == want.shape
        # An f32 sum errs in proportion to the size of its terms, not of its result.
        slack = 2e-6 * np.abs(x)
        if bits:  # Half a step for each input. A span's largest input sets its step.
            span = min(self.group, 128)
            for start in range(0, self.width, span):
                part = np.s_[..., start : start + span]
                slack[part] += np.abs(x[part]).max(-1, keepdims=True) / (2**bits - 2)
        info = torch.finfo(got.dtype)
        rounding = info.eps / 2 * np.maximum(np.abs(want), info.tiny)
        error = np.abs(got.double().numpy() - want)
        assert (error <= slack @ np.abs(weight).T + rounding).all()

    def relative_error(self, got, inputs):
        want = inputs.double().numpy() @ weight_of(*self.packed, self.group).T
        return np.linalg.norm(got.double().numpy() - want) / np.linalg.norm(want)
