"""Every way to multiply by one 4-bit weight, ours and the peers', behind one call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from common import int4

Packed = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Way:
    """How to set up a product with a weight, and the form that its inputs take."""

    build: Callable[[Packed, int], Callable[[Any], Any]]
    prepare: Callable[[Tensor], Any] = Tensor.float


def random_weight(out: int, width: int, group: int) -> Packed:
    """Its zero points are whole numbers, which onnxruntime's fast kernels need."""
    qweights = torch.randint(-128, 128, (out // 2, width), dtype=torch.int8)
    scales = 0.005 + 0.005 * torch.rand(width // group, out)
    return qweights, scales, torch.randint_like(scales, -1, 1)


def _linear(packed: Packed, group: int, int8: bool) -> int4.Linear:
    return int4.Linear.from_packed(*packed, int8_activations=int8)


def _function(packed: Packed, group: int, product: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: product(x, *packed)


def _pytorch(packed: Packed, group: int) -> Callable[[Tensor], Tensor]:
    """It holds codes from 0 to 15, and computes (code - 8) * scale + offset."""
    qweights, scales, zeros = packed
    codes = int4.unpack(qweights).int() + 8
    repacked = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    levels = torch.stack((scales, -scales * zeros), dim=-1).bfloat16()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, repacked, group, levels)


def _nibbles(codes: Tensor) -> np.ndarray:
    """Signed codes as unsigned ones, two neighbours in a row to a byte."""
    even = torch.nn.functional.pad(codes + 8, (0, codes.shape[1] % 2)).to(torch.uint8)
    return (even[:, 0::2] | even[:, 1::2] << 4).numpy()


def _onnxruntime(packed: Packed, group: int, level: int) -> Callable[[np.ndarray], Any]:
    qweights, scales, zeros = packed
    (groups, out), width = scales.shape, qweights.shape[1]
    constants = {
        "codes": _nibbles(int4.unpack(qweights)).reshape(out, groups, -1),
        "scales": scales.T.numpy(),
        "zeros": _nibbles(zeros.T),
    }
    make, vendor = onnx.helper, "com.microsoft"
    sizes: Any = {"K": width, "N": out, "block_size": group, "accuracy_level": level}
    node = make.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain=vendor, **sizes
    )
    x, y = (
        make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])
        for name, size in (("x", width), ("y", out))
    )
    stored = [onnx.numpy_helper.from_array(a, name) for name, a in constants.items()]
    model = make.make_model(
        make.make_graph([node], "layer", [x], [y], stored),
        opset_imports=[make.make_opsetid("", 21), make.make_opsetid(vendor, 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(["y"], {"x": x})[0]


# All sessions share one pool, as the layers of one model would.
onnxruntime.capi._pybind_state.set_global_thread_pool_sizes(torch.get_num_threads(), 1)

REFERENCE = Way(partial(_function, product=int4.ref_wi4a16))
WAYS = {
    "`Linear`": Way(partial(_linear, int8=False)),
    "`Linear`, int8": Way(partial(_linear, int8=True)),
    "`wi4a16`": Way(partial(_function, product=int4.wi4a16)),
    "PyTorch": Way(_pytorch, Tensor.bfloat16),
    "ORT": Way(partial(_onnxruntime, level=0), Tensor.numpy),
    "ORT, int8": Way(partial(_onnxruntime, level=4), Tensor.numpy),
}
