"""The verifier, the tiling and the emitted source. None of this needs PyTorch."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from common import fuse, tpu
from common.fuse import indexing, tiling
from common.fuse.builder import Builder
from common.fuse.graph import row_major
from common.fuse.kernel import execute


def load(builder, **strides):
    strides = dict.fromkeys(builder.loop, 0) | strides
    length = 1 + sum((builder.loop[a] - 1) * step for a, step in strides.items())
    return builder.load(builder.data("float32", length), strides)


def product(i=3, j=4, k=5):
    """y[i, j, k] * x[j, i]"""
    builder, dense = Builder({"i": i, "j": j, "k": k}), {"i": j * k, "j": k, "k": 1}
    operands = [load(builder, **dense), load(builder, j=i, i=1)]
    node = builder.compute("Mul", "{0} * {1}", operands, "float32")
    builder.store(node, dense, "float32")
    return builder.finish()


def row_reduction(op, i, j, then_subtract=False):
    builder = Builder({"i": i, "j": j})
    x = load(builder, i=j, j=1)
    node, strides = builder.reduce(op, x, ["j"]), {"i": 1, "j": 0}
    if then_subtract:
        node = builder.compute("Sub", "{0} - {1}", [x, node], "float32")
        strides = {"i": j, "j": 1}
    builder.store(node, strides, "float32")
    return builder.finish()


def edited(graph, which, **changes):
    if "size" in changes:
        changes.setdefault("strides", row_major(changes["size"]))
    nodes = (replace(n, **changes) if n.name == which else n for n in graph.nodes)
    return fuse.Graph(tuple(nodes))


@pytest.mark.parametrize(
    ("which", "changes", "says"),
    [
        ("transpose0", {"strides": (1, 3, 0)}, "rule 1"),
        ("mul0", {"inputs": ("load0", "transpose0")}, "rule 2"),
        ("mul0", {"axis": ("j", "i", "k"), "size": (4, 3, 5)}, "rule 2"),
        ("transpose0", {"size": (3, 4, 5)}, "rule 3: a Transpose"),
        ("broadcast0", {"inputs": ("load1",)}, "rule 3: a Broadcast"),
        ("broadcast0", {"size": (6, 4, 5)}, "rule 3: a Broadcast"),
        ("load1", {"offset": 1}, "inside its Data"),
        ("load1", {"offset": -1}, "inside its Data"),
        ("mul0", {"inputs": ("load0", "store0")}, "inputs before it"),
        ("output0", {"name": "print('x')\nload9"}, "is called"),
        ("load0", {"axis": ("i", "j", "k\nprint('x')")}, "has the axes"),
        ("store0", {"dtype": "float32; print('x')"}, "has type"),
        ("store0", {"dtype": "float64"}, "has type"),
    ],
)
def test_no_source_comes_from_a_broken_graph(which, changes, says):
    with pytest.raises(fuse.GraphError, match=says):
        fuse.emit(edited(product(), which, **changes))


def test_a_view_is_mapped_exactly_or_refused():
    rng, source, mapped = np.random.default_rng(0), (3, 4, 6), 0
    for _ in range(1000):
        size, strides = rng.integers(1, 5, 2), rng.integers(0, 26, 2)
        offset = rng.integers(12)
        points = np.indices(size).reshape(2, -1)
        flat = offset + strides @ points
        if flat.max() < 72 and (
            view := indexing.view_map(source, size, strides, offset)
        ):
            mapped += 1
            want = np.unravel_index(flat, source)
            assert np.array_equal(view.start[:, None] + view.steps @ points, want)
    assert mapped > 100
    assert indexing.view_map((3, 4), (12,), (1,), 0) is None


def test_a_transposed_broadcast_on_a_ragged_grid(small_blocks):
    rng = np.random.default_rng(0)
    y, x = rng.random((2, 11, 130), "f"), rng.random((11, 2, 1), "f")
    kernel = fuse.Kernel(product(2, 11, 130))
    assert "grid=(2, 2)" in kernel.source
    np.testing.assert_array_equal(*kernel(y, x), y * x.transpose(1, 0, 2))


@pytest.mark.parametrize(("op", "oracle"), [("Sum", np.sum), ("Max", np.max)])
def test_a_running_total_on_two_cores(op, oracle, small_blocks):
    x = np.random.default_rng(0).integers(-99, 0, (20, 300)).astype("f")
    x[3, 299] = np.nan
    kernel = fuse.Kernel(row_reduction(op, 20, 300), "v4")
    assert "('parallel', 'arbitrary')" in kernel.source
    np.testing.assert_array_equal(*kernel(x), oracle(x, 1, keepdims=True))


def test_a_running_sum_keeps_what_each_block_adds(small_blocks):
    x = np.zeros((3, 128 * 21), "f")
    x[:, ::128] = 1  # In f32, 2**24 + 1 is 2**24.
    x[:, 0] = 2**24, np.inf, -np.inf
    (got,) = fuse.Kernel(row_reduction("Sum", *x.shape))(x)
    np.testing.assert_array_equal(got[:, 0], [2**24 + 20, np.inf, -np.inf])


@pytest.mark.parametrize(
    "graph",
    [
        product(500, 300, 1001),
        row_reduction("Sum", 3, 50_000_001),
        row_reduction("Max", 3000, 40_000, then_subtract=True),
    ],
)
def test_hundreds_of_megabytes_fit_the_smallest_vmem(graph):
    shapes = [jax.ShapeDtypeStruct(n.size, n.dtype) for n in graph.find("Load")]
    tpu.check(execute(fuse.emit(graph))["call"], *shapes, chip="v4")
    with pytest.raises(tpu.KernelError, match="VMEM"):
        uncut = fuse.emit(graph, tiling.whole(graph))
        tpu.check(execute(uncut)["call"], *shapes, chip="v4")
