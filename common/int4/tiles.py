"""The order in which the CPU kernel likes a weight: in tiles of 32 outputs.

Four neighbouring bytes of ``qweights`` make a 32-bit *word*, with four columns of an
even row and of an odd one. A tile is 16 rows of such words, transposed, so that a
vector load puts another pair of outputs in each lane and nothing is ever summed across
lanes. Codes are stored plus 8, from 0 to 15, so that a mask is enough to unpack one.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE = 32  # outputs
PAIRS = TILE // 2  # One word for each fills a cache line.
PLUS_8 = 0x8888_8888 - 2**32  # Adding 8 to a signed nibble flips its top bit.


class Tiled(NamedTuple):
    """A weight in tiles, with both of its sides padded to a multiple of 32."""

    words: Tensor  # int32 (tiles, in / 4, 16)
    # f32 (tiles, groups, 4, 16). A group's four rows are the scales of the even outputs
    # and of the odd ones, and then their zeros.
    levels: Tensor
    out: int
    width: int
    group: int


def tile(qweights: Tensor, scales: Tensor, zeros: Tensor, group: int) -> Tiled:
    """Rearrange a checked weight, into new tensors."""
    pairs, width = qweights.shape
    tiles = -(-pairs // PAIRS)
    padded = qweights.new_zeros(tiles * PAIRS, width + -width % TILE)
    padded[:pairs, :width] = qweights
    words = padded.view(torch.int32).view(tiles, PAIRS, -1).mT.contiguous()
    words ^= PLUS_8
    rows = [part[:, odd::2].float() for part in (scales, zeros) for odd in (0, 1)]
    levels = pad(torch.stack(rows), (0, -pairs % PAIRS)).unflatten(2, (tiles, PAIRS))
    levels = levels.permute(2, 1, 0, 3).contiguous()
    return Tiled(words, levels, 2 * pairs, width, group)


def untile(tiled: Tiled) -> tuple[Tensor, Tensor, Tensor]:
    """Undo :func:`tile`, into new tensors. The scales and zeros are f32."""
    words, levels, out, width, _ = tiled
    qweights = (words ^ PLUS_8).mT.contiguous().flatten(0, 1).view(torch.int8)
    rows = levels.permute(2, 1, 0, 3).flatten(2)[..., : out // 2]
    scales, zeros = (torch.stack((*two,), dim=-1).flatten(1) for two in rows.split(2))
    return qweights[: out // 2, :width].contiguous(), scales, zeros
