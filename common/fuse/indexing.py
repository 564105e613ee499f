"""Which element of a tensor each point of a loop nest needs.

An index is a matrix of integers with a row for each dimension of the tensor. A row
holds a constant, and then a step for each axis of the loop: in a loop over (i, j), the
row (3, 0, 2) means ``3 + 2 * j``.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Index = np.ndarray


def along(dims: Sequence[str | None], axes: Sequence[str]) -> Index:
    """The index that walks each dimension along the axis it names, or stays at 0."""
    rows = [[0, *(axis == dim for axis in axes)] for dim in dims]
    return np.array(rows, np.int64).reshape(len(dims), 1 + len(axes))


def broadcast(index: Index, shape: Sequence[int]) -> Index:
    """From an index into a result, the index into an operand of `shape`."""
    moves = np.array(shape, np.int64) > 1
    return index[len(index) - len(shape) :] * moves[:, None]


def address(
    index: Index, strides: Sequence[int], axes: Sequence[str]
) -> tuple[dict[str, int], int]:
    """The stride of each loop axis, and the offset, in a tensor with `strides`."""
    offset, *steps = (np.array(strides, np.int64) @ index).tolist()
    return dict(zip(axes, steps, strict=True)), offset


@dataclass(frozen=True)
class ViewMap:
    """Element `i` of a view is element ``start + steps @ i`` of its source."""

    start: np.ndarray
    steps: np.ndarray

    def __call__(self, index: Index) -> Index:
        source = self.steps @ index
        source[:, 0] += self.start
        return source


def view_map(
    source: Sequence[int], size: Sequence[int], strides: Sequence[int], offset: int
) -> ViewMap | None:
    """The map of a view, from the strides that it has on a row-major `source`.

    None if a dimension of the view runs off the end of one row of the source and into
    the next, as after flattening. Such an index needs a division, so no strides can
    rebuild it.
    """
    moving = [stride * (n > 1) for n, stride in zip(size, strides, strict=True)]
    places = [np.unravel_index(flat, source) for flat in (offset, *moving)]
    start, *steps = np.array(places, np.int64).reshape(len(places), len(source))
    matrix = np.array(steps, np.int64).reshape(len(size), len(source)).T
    last = start + matrix @ (np.array(size, np.int64) - 1)
    return ViewMap(start, matrix) if all(last < source) else None
