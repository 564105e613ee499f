"""Types that Mosaic's lowering lets through, but that a chip cannot compute in.

Users report the shift and f16 failures in issues 38988, 37367 and 38986 of jax-ml/jax,
and in pull request 3204 of pytorch/helion.
"""

import numpy as np

from common.tpu.chips import Chip
from common.tpu.errors import KernelError
from common.tpu.program import Block, Step

# Steps that only move values, or convert them.
_MOVES = {
    *("get", "swap", "masked_load", "masked_swap", "convert_element_type"),
    *("bitcast", "bitcast_convert_type", "broadcast_in_dim", "reshape", "squeeze"),
    *("slice", "concatenate", "transpose"),
}


def check_types(body: Block, chip: Chip) -> None:
    for step in body.walk():
        if problem := _problem(step, chip):
            raise KernelError(f"unsupported type. At {step.site}, {problem}")


def _problem(step: Step, chip: Chip) -> str | None:
    operands = [value for value in step.inputs if value.space is None]
    if step.kind == "dot_general":
        left, right = (value.dtype for value in operands)
        if not chip.sheet.is_matmul_supported(left, right):
            return (
                f"the MXU of {chip.name} cannot multiply {left} by {right}. "
                "Convert both to bfloat16 first."
            )
    elif step.kind.startswith("shift_") and operands[0].bits <= 8:
        return f"a TPU cannot shift {operands[0].dtype}. Convert it to int32 first."
    elif (
        not step.bodies
        and step.kind not in _MOVES
        and any(value.dtype == np.float16 for value in operands)
    ):
        return (
            f"a TPU has no float16 arithmetic for `{step.kind}`. "
            "Convert to float32 or bfloat16 first."
        )
    return None
