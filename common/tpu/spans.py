"""What the simulator records: who did what, from when to when."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from common.tpu.errors import Site
from common.tpu.topology import Link

GROUPS = ("regions", "cores", "copies", "links")


class Lane(NamedTuple):
    """A row of a timeline. `group` is one of `GROUPS`."""

    group: str
    chip: int
    number: int  #: the core, or the chip at a link's far end


class Span(NamedTuple):
    """Something that happens on a lane, from one cycle to another."""

    lane: Lane
    #: On a core: "compute", "wait" or "overhead". A copy: "load", "store", "copy" or,
    #: between chips, "link". On a link: "link" or "blocked". Otherwise "region".
    kind: str
    label: str
    start: float
    end: float
    site: Site | None = None
    flowing: float | None = None  #: when the bytes of a copy begin to move

    @property
    def cycles(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Names:
    """Chips as a kernel knows them: by their position in the mesh."""

    chips: Sequence[int]  #: at each position
    cores: int  #: that each chip uses

    @property
    def reordered(self) -> bool:
        return list(self.chips) != list(range(len(self.chips)))

    def rank(self, chip: int) -> int:
        """For sorting. A chip that is not in the mesh may still carry its flows."""
        return self.chips.index(chip) if chip in self.chips else len(self.chips) + chip

    def number(self, chip: int) -> str:
        if self.reordered and chip not in self.chips:
            return f"(chip {chip})"
        return str(self.chips.index(chip) if self.reordered else chip)

    def chip(self, chip: int) -> str:
        return f"{'position' if self.reordered else 'chip'} {self.number(chip)}"

    def link(self, link: Link) -> str:
        return f"link {self.number(link[0])}→{self.number(link[1])}"

    def lane(self, lane: Lane) -> str:
        if lane.group == "links":
            return self.link((lane.chip, lane.number))
        words = [self.chip(lane.chip)] if len(self.chips) > 1 else []
        if self.cores > 1:
            words.append(f"core {lane.number}")
        if lane.group != "cores":
            words.append(lane.group)
        return " ".join(words) or "core"


def stacked(spans: Iterable[Span], names: Names) -> dict[Lane, list[list[Span]]]:
    """The lanes from top to bottom, each as rows in which no two spans overlap."""
    lanes: dict[Lane, list[list[Span]]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.cycles > 0:
            rows = lanes[span.lane]
            row = next((row for row in rows if row[-1].end <= span.start), None)
            if row is None:
                rows.append(row := [])
            row.append(span)

    def place(lane: Lane) -> tuple[int, ...]:
        is_link = lane.group == "links"
        number = names.rank(lane.number) if is_link else lane.number
        return is_link, names.rank(lane.chip), number, GROUPS.index(lane.group)

    return {lane: lanes[lane] for lane in sorted(lanes, key=place)}
