"""Where chips sit, and the links between them."""

import math
from collections.abc import Sequence

#: Chips along x, y and z. Chip numbers count along x first.
Topology = tuple[int, ...]
#: The chips at the two ends of a link. Each direction is a link of its own.
Link = tuple[int, int]

MAX_SIDE = 4
_USUAL = [(1, 1, 1), (2, 1, 1), (2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4)]


def holding(chips: int, sides: Sequence[int] | None) -> Topology:
    """`sides` if it holds `chips` chips, and for None the smallest usual shape."""
    if sides is None:
        sides = next((s for s in _USUAL if math.prod(s) >= chips), _USUAL[-1])
    if not (
        isinstance(sides, Sequence)
        and 1 <= len(sides) <= 3
        and all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides)
    ):
        raise ValueError(
            f"topology is {sides!r}, but must be up to three sides of 1 to {MAX_SIDE} "
            "chips, such as (2, 2)."
        )
    if math.prod(sides) < chips:
        raise ValueError(
            f"the mesh needs {chips} chips, but topology {tuple(sides)} has only "
            f"{math.prod(sides)}. The largest is {_USUAL[-1]}."
        )
    return (*sides, 1, 1)[:3]


def route(source: int, target: int, topology: Topology) -> list[Link]:
    """The directed links that a copy crosses: along x first, then y, then z."""
    links = []
    here, stride = source, 1
    for side in topology:
        distance = target // stride % side - here // stride % side
        step = stride if distance > 0 else -stride
        for _ in range(abs(distance)):
            links.append((here, here + step))
            here += step
        stride *= side
    return links
