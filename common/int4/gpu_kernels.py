"""The Triton kernels behind :func:`common.int4.gpu.matmul`.

A program takes `PAIRS` rows of bytes, which hold twice as many rows of the weight, and
walks along one part of their width, `STEP` columns at a time. A group is `GROUP_STEPS`
whole steps. All tensors are contiguous, and `y` is `(parts, batch, OUT)`.
"""

import triton
import triton.language as tl

#: Whether Triton runs kernels on the CPU, in NumPy. It decides as it is imported.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Four bytes in $4 become four low codes in $0 and $1, and four high ones in $2 and $3.
# `prmt` gives each byte a half of a word. `lop3` with table 0x6A is (a & b) ^ c: it
# keeps a nibble, adds 8 by flipping its top bit, and puts an exponent above it.
_UNPACK = """{{
    .reg .b32 front, back;
    prmt.b32 front, $4, 0, 0x4140;
    prmt.b32 back, $4, 0, 0x4342;
    lop3.b32 $0, front, 0x000F000F, {bits}, 0x6A;
    lop3.b32 $1, back, 0x000F000F, {bits}, 0x6A;
    shr.b32 front, front, 4;
    shr.b32 back, back, 4;
    lop3.b32 $2, front, 0x000F000F, {bits}, 0x6A;
    lop3.b32 $3, back, 0x000F000F, {bits}, 0x6A;
}}"""
#: PTX that gives each code plus an offset, as a 16-bit float, and then that offset.
UNPACK_BF16 = tl.constexpr(_UNPACK.format(bits="0x43084308"))
UNPACK_FP16 = tl.constexpr(_UNPACK.format(bits="0x64086408"))
OFFSET_BF16, OFFSET_FP16 = tl.constexpr(128 + 8), tl.constexpr(1024 + 8)


@triton.jit
def gemv(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    y_ptr: tl.tensor,
    part_steps: int,
    OUT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_STEPS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One row of inputs, on the ordinary f32 units."""
    tile, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    pairs = tile * PAIRS + tl.arange(0, PAIRS)[:, None]
    pair_exists = _below(pairs, OUT // 2, PAIRS)

    # Each column of a step has a sum of its own, so threads meet only at the end.
    even = tl.zeros((PAIRS, STEP), tl.float32)
    odd = tl.zeros((PAIRS, STEP), tl.float32)
    first, last = _steps(part_steps, WIDTH, STEP)
    for step in tl.range(first, last, num_stages=3):
        columns = step * STEP + tl.arange(0, STEP)[None, :]
        column_exists = _below(columns, WIDTH, STEP)
        x = tl.load(x_ptr + columns, column_exists, 0.0).to(tl.float32)
        q = tl.load(q_ptr + pairs * WIDTH + columns, pair_exists & column_exists, 0)
        low, high = _unpack(q, tl.float16)
        places = tl.cast(step // GROUP_STEPS, tl.int64) * OUT + 2 * pairs
        even_scale, odd_scale = _load_pairs(scales_ptr + places, pair_exists)
        even_zero, odd_zero = _load_pairs(zeros_ptr + places, pair_exists)
        even += (low - even_zero) * even_scale * x
        odd += (high - odd_zero) * odd_scale * x

    y_ptr += part * OUT + 2 * pairs
    tl.store(y_ptr, tl.sum(even, axis=1, keep_dims=True), pair_exists)
    tl.store(y_ptr + 1, tl.sum(odd, axis=1, keep_dims=True), pair_exists)


@triton.jit(do_not_specialize=["batch"])
def gemm(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    y_ptr: tl.tensor,
    part_steps: int,
    batch: int,
    OUT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_STEPS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`ROWS` rows of inputs at a time, on the tensor cores if they have 16 bits.

    It computes the transpose, `W @ x.T`, because a tensor core's right operand can be
    the narrower. Codes are multiplied as they are, so no weight is ever rounded.
    """
    tile, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row_tiles = tl.cdiv(batch, ROWS)  # Neighbouring programs read the same bytes.
    rows = tile % row_tiles * ROWS + tl.arange(0, ROWS)[None, :]
    pairs = tile // row_tiles * PAIRS + tl.arange(0, PAIRS)[:, None]
    row_exists, pair_exists = rows < batch, _below(pairs, OUT // 2, PAIRS)

    even = tl.zeros((PAIRS, ROWS), tl.float32)
    odd = tl.zeros((PAIRS, ROWS), tl.float32)
    first, last = _steps(part_steps, WIDTH, STEP)
    for step in tl.range(first, last, num_stages=4):
        columns = step * STEP + tl.arange(0, STEP)
        across, down = columns[None, :], columns[:, None]
        x_exists = row_exists & _below(down, WIDTH, STEP)
        x = tl.load(x_ptr + rows * WIDTH + down, x_exists, 0.0)
        q_exists = pair_exists & _below(across, WIDTH, STEP)
        low, high = _unpack(
            tl.load(q_ptr + pairs * WIDTH + across, q_exists, 0), x.dtype
        )
        places = tl.cast(step // GROUP_STEPS, tl.int64) * OUT + 2 * pairs
        even_scale, odd_scale = _load_pairs(scales_ptr + places, pair_exists)
        even_zero, odd_zero = _load_pairs(zeros_ptr + places, pair_exists)
        # A product with ones puts the sum of x in every thread that needs it. Made by
        # `tl.full`, they would want x in a second layout, which is not prefetched.
        x_sum = _dot(low * 0 + 1, x)
        even += (_dot(low, x) - even_zero * x_sum) * even_scale
        odd += (_dot(high, x) - odd_zero * x_sum) * odd_scale

    y_ptr += (part * batch + rows) * OUT + 2 * pairs
    tl.store(y_ptr, even, pair_exists & row_exists)
    tl.store(y_ptr + 1, odd, pair_exists & row_exists)


@triton.jit
def add_parts(
    parts_ptr: tl.tensor,
    y_ptr: tl.tensor,
    size: int,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up `(PARTS, size)` in a fixed order, so that every call rounds alike."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts_ptr + part * size + places, places < size)
    tl.store(y_ptr + places, total, places < size)


@triton.jit
def _unpack(q: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high codes of int8 `q`, exactly, as floats."""
    if INTERPRETED or dtype == tl.float32:  # The interpreter cannot run PTX.
        return ((q << 4) >> 4).to(dtype), (q >> 4).to(dtype)
    else:
        ptx: tl.constexpr = UNPACK_BF16 if dtype == tl.bfloat16 else UNPACK_FP16
        offset: tl.constexpr = OFFSET_BF16 if dtype == tl.bfloat16 else OFFSET_FP16
        low, high = tl.inline_asm_elementwise(
            ptx, "=r,=r,=r,=r,r", [q], (dtype.value,) * 2, is_pure=True, pack=4
        )
        return low - offset, high - offset


@triton.jit
def _steps(
    part_steps: int, WIDTH: tl.constexpr, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first step of this program's part, and the one after its last."""
    first = tl.program_id(1) * part_steps
    return first, tl.minimum(first + part_steps, tl.cdiv(WIDTH, STEP))


@triton.jit
def _below(index: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """`index < SIZE`, in a form that compiles to nothing if no tile is ragged."""
    return (index < SIZE) | (SIZE % TILE == 0)


@triton.jit
def _load_pairs(ptr: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    even, odd = tl.load(ptr, exists, 0.0), tl.load(ptr + 1, exists, 0.0)
    return even.to(tl.float32), odd.to(tl.float32)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Sums are in f32. By default, f32 operands would be cut to 10 bits (TF32)."""
    return tl.dot(a, b, input_precision="ieee")
