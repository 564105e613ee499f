"""Reading the Mosaic modules out of a function that has been lowered for a TPU."""

import base64
import json
from typing import Any

from jax.experimental.mosaic.dialects import tpu
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager


def modules(lowered: Any) -> list[str]:
    """Each kernel's MLIR, which JAX stores as bytecode in a custom call."""
    bodies = []

    def visit(op: Any) -> Any:
        attributes = op.attributes
        if op.name == "stablehlo.custom_call" and (
            attributes["call_target_name"].value == "tpu_custom_call"
        ):
            config = json.loads(attributes["backend_config"].value)
            bodies.append(base64.b64decode(config["custom_call_config"]["body"]))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return [_text(body) for body in bodies]


def _text(bytecode: bytes) -> str:
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(bytecode)
        pipeline = "builtin.module(mosaic-serde{serialize=false})"
        passmanager.PassManager.parse(pipeline).run(module.operation)
        return str(module)
