"""Operations that take more than a line. The emitter copies in those that it needs."""

import jax
import jax.numpy as jnp


def remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    """What is left of a / b, with the sign of b."""
    left = jax.lax.rem(a, b)
    return jnp.where((left != 0) & ((left < 0) != (b < 0)), left + b, left)


def floor_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """Python's a // b. floor(a / b) is not the same: 1.0 / 0.1 rounds up to 10."""
    left = jax.lax.rem(a, b)
    near = (a - left) / b
    near = jnp.where((left != 0) & ((left < 0) != (b < 0)), near - 1, near)
    whole = jnp.floor(near)
    whole = jnp.where(near - whole > 0.5, whole + 1, whole)
    whole = jnp.where(near == 0, a / b * 0, whole)  # A zero keeps the quotient's sign.
    return jnp.where(b == 0, a / b, whole)


def shift_left(a: jax.Array, bits: jax.Array) -> jax.Array:
    """a << bits. A count outside 0 to 31 shifts everything out."""
    return jnp.where((bits < 0) | (bits > 31), 0, a << (bits & 31))


def shift_right(a: jax.Array, bits: jax.Array) -> jax.Array:
    """a >> bits. A count outside 0 to 31 leaves only the sign."""
    return a >> jnp.where((bits < 0) | (bits > 31), 31, bits)


def accumulate(ref: jax.Ref, part: jax.Array) -> jax.Array:
    """Kahan's sum: ref[0] is the total, and ref[1] what rounding has kept out of it."""
    before, part = ref[0], part + ref[1]
    total = before + part
    ref[0] = total
    ref[1] = jnp.where(jnp.abs(total) < jnp.inf, part - (total - before), 0.0)
    return total


def largest(x: jax.Array, axis: int, keepdims: bool) -> jax.Array:
    """jnp.max, which on a CPU under JAX 0.10 overlooks the NaNs of a large array."""
    nans = jnp.sum(jnp.where(jnp.isnan(x), 1.0, 0.0), axis, keepdims=keepdims)
    return jnp.where(nans > 0, jnp.nan, jnp.max(x, axis, keepdims=keepdims))


def smallest(x: jax.Array, axis: int, keepdims: bool) -> jax.Array:
    """jnp.min, which on a CPU under JAX 0.10 overlooks the NaNs of a large array."""
    nans = jnp.sum(jnp.where(jnp.isnan(x), 1.0, 0.0), axis, keepdims=keepdims)
    return jnp.where(nans > 0, jnp.nan, jnp.min(x, axis, keepdims=keepdims))


HELPERS = (
    *(remainder, floor_divide, shift_left, shift_right),
    *(accumulate, largest, smallest),
)
