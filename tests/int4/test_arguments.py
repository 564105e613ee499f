"""A bad argument is a `ValueError` that names it, before any kernel runs."""

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from common import int4
from common.int4 import kernels
from tests.int4.oracle import Layer

PRODUCTS = [int4.wi4a16, int4.wi4a16_gemv, int4.wi4a16_gemm, int4.ref_wi4a16]
LAYER = Layer(out=38, width=200, group=64)
X = LAYER.inputs(3)
QWEIGHTS, SCALES, ZEROS = LAYER.packed


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


BAD = {
    "inputs must be a torch.Tensor, not ndarray": {"inputs": X.numpy()},
    "inputs has dtype torch.float64": {"inputs": X.double()},
    r"inputs has shape \(3, 199\)": {"inputs": X[:, 1:]},
    r"inputs has shape \(\)": {"inputs": X[0, 0]},
    "inputs is on meta": {"inputs": X.to("meta")},
    "inputs must be a dense tensor": {"inputs": X.to_sparse()},
    "inputs requires grad": {"inputs": X.clone().requires_grad_()},
    "inputs has a shape but no data": {"inputs": TwoTensor(X, X.clone())},
    "zeros has a shape but no data": {"zeros": torch._efficientzerotensor(ZEROS.shape)},
    "qweights has dtype torch.uint8": {"qweights": QWEIGHTS.view(torch.uint8)},
    "qweights has dtype torch.int32": {"qweights": QWEIGHTS.int()},
    r"qweights has shape \(1, 19, 200\)": {"qweights": QWEIGHTS[None]},
    r"qweights has shape \(0, 200\)": {"qweights": QWEIGHTS[:0]},
    "qweights has a shape but no data": {"qweights": freed(QWEIGHTS)},
    "for the 36 rows in qweights": {"qweights": QWEIGHTS[1:]},
    "Pass scales.T instead": {"scales": SCALES.T},
    "scales has dtype torch.int64": {"scales": SCALES.long()},
    "scales requires grad": {"scales": SCALES.clone().requires_grad_()},
    "Pass zeros.T instead": {"zeros": ZEROS.T},
    "zeros must be a torch.Tensor, not NoneType": {"zeros": None},
    "scales has 4 groups, but zeros has 3": {"zeros": ZEROS[1:]},
    "scales has 3 groups, but no group_size": {
        "scales": SCALES[1:],
        "zeros": ZEROS[1:],
    },
    "into 7 groups, but scales has 4": {"group_size": 32},
    "into 1 groups, but scales has 4": {"group_size": 2**70},
    "group_size is 50": {"group_size": 50},
    "group_size is 16": {"group_size": 16},
    "group_size is 0": {"group_size": 0},
    "group_size is -64": {"group_size": -64},
    "group_size is 64.0": {"group_size": 64.0},
    "format is 'NN'": {"format": "NN"},
    r"output has shape \(38, 3\)": {"output": torch.empty(38, 3)},
    "output has dtype torch.float16": {"output": torch.empty(3, 38).half()},
    "output overlaps itself": {"output": torch.empty(38).expand(3, 38)},
    "output requires grad": {"output": torch.empty(3, 38, requires_grad=True)},
    "output has a shape but no data": {"output": freed(torch.empty(3, 38))},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_is_named(monkeypatch, message):
    monkeypatch.delattr(kernels, "multiply")
    good = {"inputs": X, "qweights": QWEIGHTS, "scales": SCALES, "zeros": ZEROS}
    for product in PRODUCTS:
        with pytest.raises(ValueError, match=message):
            product(**good | BAD[message])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_welcome_while_gradients_are_off(mode):
    x, scales = torch.nn.Parameter(X), torch.nn.Parameter(SCALES)
    with mode():
        y = int4.wi4a16(x, QWEIGHTS, scales, ZEROS, np.int64(64))
    LAYER.assert_product(y, X)


def test_the_advice_for_unsigned_codes_is_right():
    codes = int4.unpack(QWEIGHTS) + 8
    unsigned = codes[0::2].to(torch.uint8) + 16 * codes[1::2].to(torch.uint8)
    with pytest.raises(ValueError, match=r"\(qweights \^ 0x88\).view\(torch.int8\)"):
        int4.unpack(unsigned)
    assert torch.equal(int4.unpack((unsigned ^ 0x88).view(torch.int8)), codes - 8)
