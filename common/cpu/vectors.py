"""A small vocabulary for saying, inside a Numba kernel, what goes in which register.

Its one noun is the **block**: a matrix of ``(rows, lanes)`` numbers that lives in
vector registers, with a shape that is known while compiling. ``+ - * / & ^ << >>`` work
lane by lane, and stretch a number or an axis of length 1 as NumPy does. A block may be
wider than a register, so one kernel serves every processor. Only :func:`dot2` and
:func:`dot4` name instructions. None of these functions can be called from plain Python.

Example:
    >>> @numba.njit
    ... def double(x):
    ...     vectors.store(x, (0, 0), 2 * vectors.load(x, (0, 0), (2, 16)))
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from common.cpu.blocks import (
    I32,
    Block,
    Builder,
    block_of,
    broadcast,
    call,
    concatenate,
    constants,
    intrinsic,
    pick,
    require,
    rows_of,
    stretch,
)
from common.cpu.memory import array_at, load, load_padded, prefetch, store
from common.cpu.target import LANES, PATH

__all__ = [
    "array_at",
    "bitcast",
    "convert",
    "dot2",
    "dot4",
    "finish4",
    "from_float16",
    "join",
    "largest",
    "load",
    "load_padded",
    "maximum",
    "prefetch",
    "shuffle",
    "store",
    "to_float16",
    "total",
    "transpose",
    "zeros",
]

_Emit = Callable[..., ir.Value]


def _row_by_row(function: _Emit, blocks: int = 1) -> _Emit:
    """Code that applies `function(builder, *rows)` to the first `blocks` arguments."""

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        inputs = signature.args[:blocks]
        shape = broadcast(inputs[0].dtype, *inputs)
        rows = zip(*(stretch(builder, a, shape) for a in args[:blocks]), strict=True)
        return block_of(builder, (function(builder, *row) for row in rows))

    return emit


@intrinsic
def zeros(typing: Any, shape: Any, dtype: Any) -> Any:
    """A block of zeros. `shape` is ``(rows, lanes)``."""
    block = Block(dtype.dtype, *constants(shape))
    return block(shape, dtype), lambda context, *_: context.get_constant_null(block)


@intrinsic
def bitcast(typing: Any, block: Any, dtype: Any) -> Any:
    """The same bits as another dtype, at no cost."""
    lanes, left_over = divmod(block.lanes * block.dtype.bitwidth, dtype.dtype.bitwidth)
    require(not left_over, f"a row of {block} is no whole number of {dtype.dtype}.")
    result = Block(dtype.dtype, block.rows, lanes)
    return result(block, dtype), _row_by_row(lambda b, x: b.bitcast(x, result.row_type))


@intrinsic
def convert(typing: Any, block: Any, dtype: Any) -> Any:
    """Integers as f32, or as integers of another width."""
    require(block.dtype != types.float32, f"convert takes integers, not {block}.")
    result = Block(dtype.dtype, block.rows, block.lanes)

    def one_row(builder: Builder, row: ir.Value) -> ir.Value:
        if result.dtype == types.float32:
            cast = builder.sitofp if block.dtype.signed else builder.uitofp
        elif result.dtype.bitwidth < block.dtype.bitwidth:
            cast = builder.trunc
        else:
            cast = builder.sext if block.dtype.signed else builder.zext
        return cast(row, result.row_type)

    return result(block, dtype), _row_by_row(one_row)


@intrinsic
def from_float16(typing: Any, bits: Any) -> Any:
    """f32 from the bits of fp16, held as uint16. It needs ``cpu.HAS_FLOAT16``."""
    result = Block(types.float32, bits.rows, bits.lanes)
    halves = ir.VectorType(ir.HalfType(), bits.lanes)
    emit = _row_by_row(lambda b, row: b.fpext(b.bitcast(row, halves), result.row_type))
    return result(bits), emit


@intrinsic
def to_float16(typing: Any, block: Any) -> Any:
    """The bits of the nearest fp16, as uint16. It needs ``cpu.HAS_FLOAT16``."""
    result = Block(types.uint16, block.rows, block.lanes)
    halves = ir.VectorType(ir.HalfType(), block.lanes)
    emit = _row_by_row(lambda b, x: b.bitcast(b.fptrunc(x, halves), result.row_type))
    return result(block), emit


@intrinsic
def join(typing: Any, left: Any, right: Any) -> Any:
    """Two blocks of one shape, side by side."""
    require(left == right, f"join takes two alike, not {left} and {right}.")
    result = Block(left.dtype, left.rows, 2 * left.lanes)
    return result(left, right), _row_by_row(lambda b, *rows: concatenate(b, rows), 2)


@intrinsic
def shuffle(typing: Any, block: Any, order: Any) -> Any:
    """``block[:, order]``, for a tuple of constants."""
    lanes = constants(order)
    require(set(lanes) <= set(range(block.lanes)), f"{block} lacks some of {lanes}.")
    result = Block(block.dtype, block.rows, len(lanes))
    return result(block, order), _row_by_row(lambda b, row: pick(b, [row], lanes))


@intrinsic
def transpose(typing: Any, block: Any) -> Any:
    """``block.T``, for a square block of side 4, 8 or 16."""
    side = block.lanes
    require(block.rows == side and side in (4, 8, 16), f"cannot transpose {block}.")
    # Lanes move most cheaply within a run of four. So riffle twice, which transposes
    # every 4 x 4 square, and then exchange whole squares across the diagonal.
    riffle = [i // 4 * 4 + i % 4 // 2 + i % 2 * side for i in range(side)]
    stages = [(apart, riffle, 2) for apart in (2, 1)]
    stages += [
        (apart, [i + side - apart if i & apart else i for i in range(side)], apart)
        for apart in (4, 8)
        if apart < side
    ]

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        rows = list(rows_of(builder, args[0]))
        for apart, order, further in stages:
            for i in (i for i in range(side) if not i & apart):
                pair = rows[i], rows[i + apart]
                rows[i] = pick(builder, pair, order)
                rows[i + apart] = pick(builder, pair, (n + further for n in order))
        return block_of(builder, rows)

    return block(block), emit


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    """The larger in each lane of two int32 blocks."""

    def one_row(builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_signed(">", a, b), a, b)

    return broadcast(types.int32, left, right)(left, right), _row_by_row(one_row, 2)


def _across_lanes(block: Any, operation: str) -> Any:
    require(block.dtype == types.int32, f"{block} must be int32.")
    name = f"llvm.vector.reduce.{operation}.v{block.lanes}i32"

    def one_row(builder: Builder, row: ir.Value) -> ir.Value:
        number = call(builder, name, I32, row)
        return builder.insert_element(ir.VectorType(I32, 1)(None), number, I32(0))

    return Block(types.int32, block.rows, 1)(block), _row_by_row(one_row)


@intrinsic
def largest(typing: Any, block: Any) -> Any:
    """The largest number in each row of an int32 block, as a block ``(rows, 1)``."""
    return _across_lanes(block, "smax")


@intrinsic
def total(typing: Any, block: Any) -> Any:
    """The sum of each row of an int32 block, as a block ``(rows, 1)``."""
    return _across_lanes(block, "add")


@intrinsic
def dot2(typing: Any, sums: Any, a: Any, b: Any) -> Any:
    """``sums + a0 * b0 + a1 * b1`` in each lane.

    All three are int32 blocks, but each lane of ``a`` and ``b`` holds two int16.
    """
    return _dot(sums, a, b, terms=2)


@intrinsic
def dot4(typing: Any, sums: Any, a: Any, b: Any) -> Any:
    """Like :func:`dot2`, for four int8 in each lane. Those in ``a`` are from 0 to 15.

    Its sums are unfinished. Start from zeros, call it at most eight times, and give the
    result to :func:`finish4`.
    """
    return _dot(sums, a, b, terms=4)


@intrinsic
def finish4(typing: Any, sums: Any) -> Any:
    """The sums of :func:`dot4` as int32. AVX2 keeps each as two int16 until then."""

    def one_register(builder: Builder, row: ir.Value) -> ir.Value:
        if PATH != "avx2":
            return row
        return _dot_avx2(builder, 2, row.type(None), row, row.type(0x0001_0001))

    return sums(sums), _register_by_register(one_register, sums, 1)


def _dot(sums: Any, a: Any, b: Any, terms: int) -> Any:
    def one_register(builder: Builder, *operands: ir.Value) -> ir.Value:
        return _DOTS[PATH](builder, terms, *operands)

    result = broadcast(types.int32, sums, a, b)
    return result(sums, a, b), _register_by_register(one_register, result, 3)


def _register_by_register(function: _Emit, shape: Block, blocks: int) -> _Emit:
    """Like `_row_by_row`, for an instruction that takes exactly one register."""
    registers, left_over = divmod(shape.lanes, LANES)
    usable = registers.bit_count() == 1 and not left_over
    require(usable, f"{shape} must fill 1, 2, 4, ... registers of {LANES} lanes.")

    def one_row(builder: Builder, *rows: ir.Value) -> ir.Value:
        pieces = []
        for start in range(0, shape.lanes, LANES):
            lanes = range(start, start + LANES)
            operands = [pick(builder, [row], lanes) for row in rows]
            pieces.append(function(builder, *operands))
        return concatenate(builder, pieces)

    return _row_by_row(one_row, blocks)


def _split(builder: Builder, words: ir.Value, terms: int) -> ir.Value:
    """The same register, seen as `terms` narrow integers to a lane."""
    return builder.bitcast(words, ir.VectorType(ir.IntType(32 // terms), LANES * terms))


def _dot_vnni(builder: Builder, terms: int, sums: Any, a: Any, b: Any) -> ir.Value:
    name = "vpdpwssd" if terms == 2 else "vpdpbusd"
    return call(builder, f"llvm.x86.avx512.{name}.512", sums.type, sums, a, b)


def _dot_avx2(builder: Builder, terms: int, sums: Any, a: Any, b: Any) -> ir.Value:
    a, b = _split(builder, a, terms), _split(builder, b, terms)
    if terms == 2:
        pairs = call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, a, b)
        return builder.add(sums, pairs)
    shorts = _split(builder, sums, 2)
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts.type, a, b)
    return builder.bitcast(builder.add(shorts, pairs), sums.type)


def _dot_portable(builder: Builder, terms: int, sums: Any, a: Any, b: Any) -> ir.Value:
    wide = ir.VectorType(I32, LANES * terms)
    a, b = (builder.sext(_split(builder, side, terms), wide) for side in (a, b))
    products = builder.mul(a, b)
    while (count := products.type.count) > LANES:
        evens, odds = (pick(builder, [products], range(i, count, 2)) for i in (0, 1))
        products = builder.add(evens, odds)
    return builder.add(sums, products)


_DOTS = {"avx512-vnni": _dot_vnni, "avx2": _dot_avx2, "portable": _dot_portable}
