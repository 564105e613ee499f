"""Two codes to a byte."""

import numpy as np
import pytest
import torch

from common import int4
from tests.int4.oracle import codes_of

EVERY_BYTE = torch.arange(-128, 128).to(torch.int8).reshape(8, 32)


def test_the_even_row_takes_the_low_four_bits():
    packed = int4.pack(torch.tensor([[3, -8, -1], [-2, 7, 0]]))
    assert packed.dtype == torch.int8
    assert packed.view(torch.uint8).tolist() == [[0xE3, 0x78, 0x0F]]


def test_every_byte_unpacks_and_packs_again():
    codes = int4.unpack(EVERY_BYTE)
    np.testing.assert_array_equal(codes.numpy(), codes_of(EVERY_BYTE))
    assert torch.equal(int4.pack(codes), EVERY_BYTE)


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (torch.tensor([[8], [0]]), "from 0 to 8.*Subtract 8"),
        (torch.tensor([[-9], [0]]), "from -9 to 0"),
        (torch.tensor([[256], [0]]), "from 0 to 256"),
        (torch.zeros(3, 4, dtype=torch.int8), "3 rows"),
        (torch.zeros(2, 4), "dtype torch.float32"),
        (torch.zeros(4, dtype=torch.int8), "must be a matrix"),
    ],
)
def test_pack_refuses_what_does_not_fit(codes, message):
    with pytest.raises(ValueError, match=message):
        int4.pack(codes)
