"""Buffers, and the parts of them that Refs stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from common.tpu.program import HBM, VMEM, Value

SUBLANES, LANES = 8, 128

#: Start, size and stride along one axis. A size of None picks one element and drops the
#: axis. A start of None depends on data that we do not have.
Cut = tuple[int | None, int | None, int]


class Core(NamedTuple):
    position: int  #: of its chip in the mesh
    number: int  #: on that chip


@dataclass(frozen=True, eq=False)
class Buffer:
    """An allocation. Each core has its own, except that a chip's cores share HBM."""

    value: Value
    filled: bool = False  #: whether it holds data when the kernel starts
    padded: bool = False  #: a pipeline's block, which may hang over its array's edge

    @property
    def name(self) -> str:
        return self.value.name or f"unnamed {self.value.space}"


class View(NamedTuple):
    """A part of a buffer on one core."""

    buffer: Buffer
    home: Core
    box: tuple[range, ...]  #: along each of the buffer's axes
    shape: tuple[int, ...]
    bits: int
    #: The buffer's axis behind each of ours; None after a reshape or a bitcast.
    axes: tuple[int, ...] | None
    #: If false, we know only that the view lies somewhere inside `box`.
    exact: bool = True

    @staticmethod
    def whole(buffer: Buffer, core: Core) -> "View":
        shape, bits = buffer.value.shape, buffer.value.bits
        box, axes = tuple(map(range, shape)), tuple(range(len(shape)))
        return View(buffer, core, box, shape, bits, axes).on(core)

    def on(self, core: Core) -> "View":
        """The same addresses, in the memory of `core`."""
        shared = self.buffer.value.space == HBM
        return self._replace(home=Core(core.position, 0) if shared else core)

    def cut(self, cuts: Sequence[Cut]) -> "View":
        """`self[cuts]`. A cut that leaves the view makes the result inexact."""
        box, shape, axes, exact = list(self.box), [], [], self.exact
        for ours, (start, size, stride) in enumerate(cuts):
            count = 1 if size is None else size
            if size is not None:
                shape.append(size)
            if self.axes is None:
                exact = exact and count == self.shape[ours]
                continue
            axis = self.axes[ours]
            if size is not None:
                axes.append(axis)
            if start is None or not fits(start, count, stride, self.shape[ours]):
                exact = False
            elif len(box[axis]) == self.shape[ours]:
                box[axis] = box[axis][start : start + count * stride : stride]
        kept = None if self.axes is None else tuple(axes)
        return View(
            self.buffer, self.home, tuple(box), tuple(shape), self.bits, kept, exact
        )

    @property
    def space(self) -> str | None:
        return self.buffer.value.space

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop, span.step) for span in self.box)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8

    def __str__(self) -> str:
        axes = [
            ":" if len(span) == size > 1 else span_text(span)
            for span, size in zip(self.box, self.buffer.value.shape, strict=True)
        ]
        while axes and axes[-1] == ":":
            axes.pop()
        return self.buffer.name + (f"[{', '.join(axes)}]" if axes else "")


def fits(start: int, count: int, stride: int, length: int) -> bool:
    """Whether `count` elements from `start` lie inside an axis of `length`."""
    return count == 0 or (start >= 0 and start + (count - 1) * stride < length)


def span_text(span: range) -> str:
    if len(span) == 1:
        return str(span.start)
    return f"{span.start}:{span.stop}" + (f":{span.step}" if span.step > 1 else "")


def footprint(value: Value) -> int:
    """The bytes that an array takes up. In VMEM it is padded to whole tiles."""
    *outer, rows, columns = (1, 1, *value.shape)
    if value.space == VMEM:
        # An array with few rows gets a flatter tile.
        tile_rows = min(SUBLANES, 1 << (rows - 1).bit_length())
        rows += -rows % max(tile_rows, 32 // value.bits)
        columns += -columns % LANES
    return math.prod(outer) * rows * columns * value.bits // 8
