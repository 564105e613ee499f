"""The Numba type of a block, its operators, and the LLVM IR that `vectors` shares.

A block is a small matrix that lives in registers. In LLVM it is an array of rows, and
each row is a vector of any length: LLVM spreads a long one over several registers.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, errors
from numba.extending import lower_builtin, models, register_model, type_callable

Builder: TypeAlias = ir.IRBuilder
I32 = ir.IntType(32)


class Block(types.Type):
    """`rows` by `lanes` numbers of one dtype."""

    def __init__(self, dtype: Any, rows: int, lanes: int) -> None:
        self.dtype, self.rows, self.lanes = dtype, rows, lanes
        super().__init__(f"{dtype} block ({rows}, {lanes})")

    @property
    def row_type(self) -> ir.VectorType:
        if self.dtype == types.float32:
            return ir.VectorType(ir.FloatType(), self.lanes)
        return ir.VectorType(ir.IntType(self.dtype.bitwidth), self.lanes)


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(block.row_type, block.rows))


def intrinsic(function: Callable[..., Any]) -> Any:
    """Make a word of the vocabulary.

    `function` is given the Numba types of the arguments, after one that it may ignore.
    It returns the signature, and a function that emits the LLVM IR.
    """
    return extending.intrinsic(prefer_literal=True)(function)


def require(condition: bool, problem: str) -> None:
    """Refuse to compile unless `condition` holds."""
    if not condition:
        raise errors.TypingError(problem)


def constants(numbers: Any) -> list[int]:
    """The values in a tuple of integers, which must be known while compiling."""
    known = all(isinstance(number, types.IntegerLiteral) for number in numbers)
    require(known, f"a shape or an order must be made of constants, not {numbers}.")
    return [number.literal_value for number in numbers]


def broadcast(dtype: Any, *blocks: Block) -> Block:
    """The type that `blocks` stretch to. As in NumPy, an axis of length 1 repeats."""
    rows, lanes = max(b.rows for b in blocks), max(b.lanes for b in blocks)
    for block in blocks:
        fits = block.rows in (1, rows) and block.lanes in (1, lanes)
        require(fits, f"{block} does not stretch to ({rows}, {lanes}).")
        require(block.dtype == dtype, f"{block} must be {dtype}: see vectors.convert.")
    return Block(dtype, rows, lanes)


def rows_of(builder: Builder, block: ir.Value) -> list[ir.Value]:
    return cgutils.unpack_tuple(builder, block)


def block_of(builder: Builder, rows: Iterable[ir.Value]) -> ir.Value:
    return cgutils.pack_array(builder, list(rows))


def pick(builder: Builder, rows: Sequence[ir.Value], order: Iterable[int]) -> ir.Value:
    """The lanes `order`, counted along one row or along two that lie end to end."""
    lanes = [I32(lane) for lane in order]
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
    return builder.shuffle_vector(rows[0], rows[-1], mask)


def concatenate(builder: Builder, rows: Sequence[ir.Value]) -> ir.Value:
    """One long row from equal ones, whose number is a power of two."""
    if len(rows) == 1:
        return rows[0]
    half = len(rows) // 2
    halves = concatenate(builder, rows[:half]), concatenate(builder, rows[half:])
    return pick(builder, halves, range(2 * halves[0].type.count))


def stretch(builder: Builder, block: ir.Value, shape: Block) -> list[ir.Value]:
    """The rows of `block`, repeated to fill `shape`."""
    rows = rows_of(builder, block)
    if rows[0].type.count != shape.lanes:
        rows = [pick(builder, [row], [0] * shape.lanes) for row in rows]
    return rows * (shape.rows // len(rows))


def call(builder: Builder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call one of LLVM's own functions, most of which stand for one instruction."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args)


def _define(
    symbols: Sequence[Callable[..., Any]], on_floats: str, on_ints: str
) -> None:
    """Make operators work lane by lane, given the names of their LLVM instructions."""

    def result_type(left: Any, right: Any) -> Block | None:
        blocks = [side for side in (left, right) if isinstance(side, Block)]
        if not blocks:
            return None
        dtype = blocks[0].dtype
        has_one = on_floats if dtype == types.float32 else on_ints
        require(bool(has_one), f"{blocks[0]} has no operator {symbols[0].__name__}.")
        loses_fraction = isinstance(dtype, types.Integer) and any(
            isinstance(side, types.Float) for side in (left, right)
        )
        require(not loses_fraction, f"{blocks[0]} meets a float: see vectors.convert.")
        return broadcast(dtype, *blocks)

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        result = signature.return_type
        sides = []
        for value, kind in zip(args, signature.args, strict=True):
            if not isinstance(kind, Block):
                number = context.cast(builder, value, kind, result.dtype)
                empty = ir.VectorType(number.type, 1)(None)
                row = builder.insert_element(empty, number, I32(0))
                value = block_of(builder, [row])
            sides.append(stretch(builder, value, result))
        if result.dtype == types.float32:
            # "contract" lets a multiply and an add become one instruction.
            instruction, flags = getattr(builder, on_floats), ["contract"]
        else:
            signed = on_ints if result.dtype.signed else on_ints.replace("ashr", "lshr")
            instruction, flags = getattr(builder, signed), []
        pairs = zip(*sides, strict=True)
        return block_of(builder, (instruction(a, b, flags=flags) for a, b in pairs))

    for symbol in symbols:
        type_callable(symbol)(lambda context: result_type)
        for sides in (Block, Block), (Block, types.Number), (types.Number, Block):
            lower_builtin(symbol, *sides)(emit)


_define((operator.add, operator.iadd), "fadd", "add")
_define((operator.sub, operator.isub), "fsub", "sub")
_define((operator.mul, operator.imul), "fmul", "mul")
_define((operator.truediv, operator.itruediv), "fdiv", "")
_define((operator.and_, operator.iand), "", "and_")
_define((operator.xor, operator.ixor), "", "xor")
_define((operator.lshift, operator.ilshift), "", "shl")
_define((operator.rshift, operator.irshift), "", "ashr")
