"""Our Python arithmetic on scalars against XLA's."""

import itertools

import jax
import numpy as np
import pytest
from jax import lax

from common.tpu import jaxprs, scalars

OPERATIONS = [
    lax.add,
    lax.sub,
    lax.mul,
    lax.div,
    lax.rem,
    lax.max,
    lax.lt,
    lax.bitwise_xor,
]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_edges_wrap_and_round_as_xla_does(operation, dtype):
    info = np.iinfo(dtype)
    edges = [n for n in (info.min, -7, -1, 0, 1, 2, 7, info.max) if n >= info.min]
    a, b = np.array(list(itertools.product(edges, edges)), dtype).T
    (step,) = jaxprs.translate(jax.make_jaxpr(operation)(a[0], b[0])).steps
    got = list(map(scalars.rule(step), a.tolist(), b.tolist()))
    assert got == operation(a, b).tolist()
