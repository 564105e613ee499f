"""What a Llama block does between its products. Arrays are f32, with a row a token."""

import numpy as np

from common import cpu

f32 = np.float32


@cpu.kernel()
def add_and_norm(
    x: np.ndarray, update: np.ndarray, gain: np.ndarray, eps: float
) -> np.ndarray:
    """Add `update` to `x` in place. Return each row over its RMS, times `gain`."""
    normed = np.empty_like(x)
    for t in range(len(x)):
        row, squares = x[t], f32(0)
        for k in range(len(row)):
            row[k] += update[t, k]
            squares += row[k] * row[k]
        factor = f32(1 / np.sqrt(squares / len(row) + eps))
        for k in range(len(row)):
            normed[t, k] = row[k] * factor * gain[k]
    return normed


@cpu.kernel()
def gated(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """``silu(gate) * up``."""
    return gate / (f32(1) + np.exp(-gate)) * up


@cpu.kernel()
def attend(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    cache: np.ndarray,
    start: int,
) -> np.ndarray:
    """Causal attention for tokens from position `start`, which join the cache.

    `cache` is ``(2, key heads, positions, features)``, for keys and then values.
    Neighbouring query heads share a key head.
    """
    keys, values = cache[0], cache[1]
    key_heads, _, size = keys.shape
    heads = q.shape[1] // size
    mixed = np.zeros_like(q)
    query = np.empty(size, f32)
    for t in range(len(q)):
        now = start + t
        for h in range(key_heads):
            part = slice(h * size, (h + 1) * size)
            _rotate(k[t, part], cos[t], sin[t], keys[h, now])
            values[h, now] = v[t, part]
        for h in range(heads):
            part, shared = slice(h * size, (h + 1) * size), h * key_heads // heads
            _rotate(q[t, part], cos[t], sin[t], query)
            _mix(query, keys[shared, : now + 1], values[shared], mixed[t, part])
    return mixed


@cpu.kernel()
def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray) -> None:
    """Encode a position: turn each two features, half a head apart, by an angle."""
    half = len(x) // 2
    for i in range(half):
        out[i] = x[i] * cos[i] - x[half + i] * sin[i]
        out[half + i] = x[half + i] * cos[i] + x[i] * sin[i]


@cpu.kernel()
def _mix(
    query: np.ndarray, keys: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Add the values to `out`, weighted by the softmax of each key's score."""
    scores = np.empty(len(keys), f32)
    for p in range(len(keys)):
        score = f32(0)
        for i in range(len(query)):
            score += query[i] * keys[p, i]
        scores[p] = score
    weights = np.exp((scores - scores.max()) / f32(np.sqrt(len(query))))
    weights /= weights.sum()
    for p in range(len(keys)):
        weight = weights[p]
        for i in range(len(out)):
            out[i] += weight * values[p, i]
