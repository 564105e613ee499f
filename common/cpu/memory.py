"""Moving blocks between arrays and registers. `vectors` re-exports all of this."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from common.cpu.blocks import (
    I32,
    Block,
    Builder,
    block_of,
    call,
    constants,
    intrinsic,
    require,
    rows_of,
)


class _Window:
    """The part of an array that a block covers when its corner is at some index.

    Lanes run along the array's last axis, and rows along the axis before it.
    """

    def __init__(
        self, context: Any, builder: Builder, signature: Any, args: Any, block: Block
    ) -> None:
        self.context, self.builder, self.block = context, builder, block
        self.array_type, index_type = signature.args[:2]
        self.array = context.make_array(self.array_type)(context, builder, args[0])
        self.shape = cgutils.unpack_tuple(builder, self.array.shape)
        values = cgutils.unpack_tuple(builder, args[1])
        self.index = [
            context.cast(builder, value, kind, types.intp)
            for value, kind in zip(values, index_type, strict=True)
        ]

    def pointer(self, row: int | ir.Value, lane: int = 0) -> ir.Value:
        """Where one number is. It is checked if Numba's ``boundscheck`` is on."""
        *outer, top, left = self.index
        row = top.type(row) if isinstance(row, int) else row
        index = [*outer, self.builder.add(top, row)]
        index.append(self.builder.add(left, left.type(lane)))
        return cgutils.get_item_pointer(
            self.context,
            self.builder,
            self.array_type,
            self.array,
            index,
            boundscheck=self.context.enable_boundscheck,
        )

    def row_pointers(self) -> list[ir.Value]:
        self.pointer(self.block.rows - 1, self.block.lanes - 1)  # For its check.
        to_row = self.block.row_type.as_pointer()
        rows = range(self.block.rows)
        return [self.builder.bitcast(self.pointer(row), to_row) for row in rows]

    def load(self) -> ir.Value:
        rows = (self.builder.load(at, align=1) for at in self.row_pointers())
        return block_of(self.builder, rows)

    def store(self, block: ir.Value) -> None:
        rows = rows_of(self.builder, block)
        for row, at in zip(rows, self.row_pointers(), strict=True):
            self.builder.store(row, at, align=1)

    def overlap(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        """How many rows and lanes lie inside the array, and whether that is all."""
        builder, counts, whole = self.builder, [], cgutils.true_bit
        for axis, size in (-2, self.block.rows), (-1, self.block.lanes):
            room = builder.sub(self.shape[axis], self.index[axis])
            fits = builder.icmp_signed(">=", room, room.type(size))
            counts.append(builder.select(fits, room.type(size), room))
            whole = builder.and_(whole, fits)
        return counts[0], counts[1], whole

    def each_row_inside(self, spare: ir.Value, copy: Callable[..., None]) -> None:
        """Call `copy(row of the array, row of the block at spare, bytes)` for each."""
        builder = self.builder
        rows, lanes, _ = self.overlap()
        size = builder.mul(lanes, lanes.type(self.block.dtype.bitwidth // 8))
        with (
            builder.if_then(builder.icmp_signed(">", lanes, lanes.type(0))),
            cgutils.for_range(builder, rows) as loop,
        ):
            copy(
                self.pointer(loop.index), builder.gep(spare, [I32(0), loop.index]), size
            )


def _block_in(array: Any, index: Any, rows: int, lanes: int) -> Block:
    usable = isinstance(array, types.Array) and array.layout == "C" and array.ndim > 1
    require(usable, f"{array} must be a contiguous array with two or more axes.")
    whole = isinstance(index, types.BaseTuple) and len(index) == array.ndim
    require(whole, f"the index must be a tuple of {array.ndim} integers, not {index}.")
    known = array.dtype == types.float32 or isinstance(array.dtype, types.Integer)
    require(known, f"a block holds integers or float32, not {array.dtype}.")
    return Block(array.dtype, rows, lanes)


@intrinsic
def load(typing: Any, array: Any, index: Any, shape: Any) -> Any:
    """The block of `shape`, ``(rows, lanes)``, whose corner is at `index`.

    It must lie inside the array. As with any index in Numba, that is checked only
    under ``boundscheck``.
    """
    block = _block_in(array, index, *constants(shape))

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        return _Window(context, builder, signature, args, block).load()

    return block(array, index, shape), emit


@intrinsic
def load_padded(typing: Any, array: Any, index: Any, shape: Any) -> Any:
    """Like :func:`load`, but rows and lanes past the array's end read as zero."""
    block = _block_in(array, index, *constants(shape))

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        window = _Window(context, builder, signature, args, block)
        block_type = context.get_value_type(block)
        result, spare = (cgutils.alloca_once(builder, block_type) for _ in range(2))
        with builder.if_else(window.overlap()[2], likely=True) as (inside, at_edge):
            with inside:
                builder.store(window.load(), result)
            with at_edge:
                builder.store(block_type(None), spare)
                window.each_row_inside(
                    spare, lambda at, row, n: cgutils.raw_memcpy(builder, row, at, n, 1)
                )
                builder.store(builder.load(spare), result)
        return builder.load(result)

    return block(array, index, shape), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, block: Any) -> Any:
    """Write a block. Rows and lanes past the end are dropped."""
    fitting = _block_in(array, index, block.rows, block.lanes)
    require(block == fitting, f"{block} cannot be stored in an array of {array.dtype}.")

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> None:
        window = _Window(context, builder, signature, args, block)
        spare = cgutils.alloca_once(builder, args[2].type)
        with builder.if_else(window.overlap()[2], likely=True) as (inside, at_edge):
            with inside:
                window.store(args[2])
            with at_edge:
                builder.store(args[2], spare)
                window.each_row_inside(
                    spare, lambda at, row, n: cgutils.raw_memcpy(builder, at, row, n, 1)
                )

    return types.none(array, index, block), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to fetch the 64 bytes there, and do not wait.

    Any address is safe. ``array.ctypes.data`` is where an array starts.
    """

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        for_reading, into_every_cache, as_data = I32(0), I32(3), I32(1)
        options = for_reading, into_every_cache, as_data
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *options)

    return types.none(types.intp), emit


@intrinsic
def array_at(typing: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """An array over another's memory."""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        array = context.make_array(kind)(context, builder)
        sizes = cgutils.unpack_tuple(builder, args[1])
        strides = [sizes[0].type(kind.dtype.bitwidth // 8)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(
            array,
            data=data,
            shape=sizes,
            strides=strides,
            itemsize=strides[-1],
            meminfo=None,
        )
        return array._getvalue()

    return kind(types.intp, types.UniTuple(types.intp, len(shape)), dtype), emit
