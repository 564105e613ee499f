"""The result of a simulation: how long a function takes, and where the time goes."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from common.lab import figures
from common.tpu import plots
from common.tpu.chips import Chip
from common.tpu.spans import GROUPS, Lane, Names, Span, stacked

_SUMMARY_LINES = 8


@dataclass(frozen=True, repr=False)
class Timeline:
    """Predicted times, in cycles. Print it for a summary; a notebook draws it.

    "The first core" is core 0 of the chip at position 0 of the mesh.
    """

    spans: Sequence[Span]  #: everything that happened, on every core, copy and link
    chip: Chip
    names: Names
    #: What this run relies on that no published measurement covers, if anything.
    unvalidated: tuple[str, ...]

    def _first_core(self, group: str) -> Iterable[Span]:
        lane = Lane(group, self.names.chips[0], 0)
        return (span for span in self.spans if span.lane == lane)

    @property
    def cycles(self) -> float:
        """When the first core leaves its last kernel."""
        return max((span.end for span in self._first_core("cores")), default=0.0)

    @property
    def seconds(self) -> float:
        """`cycles` at the chip's clock rate."""
        return self.cycles / self.chip.clock_hz

    @property
    def end(self) -> float:
        """When the last core of all is done."""
        return max(span.end for span in self.spans)

    @property
    def regions(self) -> dict[str, float]:
        """The first core's cycles in each `jax.named_scope`, summed over its visits."""
        spans = sorted(self._first_core("regions"), key=lambda s: (s.start, -s.end))
        return _totals((span.label, span.cycles) for span in spans)

    @property
    def activities(self) -> dict[str, float]:
        """The first core's cycles by what it does or waits for, largest first."""
        spans = list(self._first_core("cores"))
        totals = _totals((_activity(span), span.cycles) for span in spans)
        if (idle := self.cycles - sum(totals.values())) >= 1:
            totals["waiting for other cores to end a kernel"] = idle
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @property
    def links(self) -> dict[str, float]:
        """The cycles for which each link moves bytes, by its name: "link 0→1"."""
        spans = (s for s in self.spans if s.lane.group == "links" and s.kind == "link")
        return dict(
            sorted(_totals((self.names.lane(s.lane), s.cycles) for s in spans).items())
        )

    @property
    def headline(self) -> str:
        note = " (unvalidated)" if self.unvalidated else ""
        return f"{self.cycles:,.0f} cycles predicted on TPU {self.chip.name}{note}"

    def __repr__(self) -> str:
        shares = list(self.activities.items())
        if len(shares) > _SUMMARY_LINES:
            rest = sum(cycles for _, cycles in shares[_SUMMARY_LINES - 1 :])
            shares[_SUMMARY_LINES - 1 :] = [("all the rest", rest)]
        width = len(f"{self.cycles:,.0f}") + 2
        lines = [f"{self.headline}, or {self.seconds * 1e6:,.1f} µs"]
        lines += [
            f"{n:{width},.0f} {n / self.cycles:4.0%}  {what}" for what, n in shares
        ]
        if self.unvalidated:
            lines.append(f"No measurement covers {' or '.join(self.unvalidated)}.")
        return "\n".join(lines)

    def plot(
        self,
        ax: Any = None,
        *,
        lanes: Sequence[str] = GROUPS,
        chips: int = 4,
        start: float = 0.0,
        end: float | None = None,
    ) -> Any:
        """Draw on `ax`, or on a new matplotlib figure, and return the figure.

        `lanes` picks among "regions" (of the first core), "cores", "copies" and
        "links". Only the first `chips` chips are drawn, from cycle `start` to `end`.
        """
        lanes = [lanes] if isinstance(lanes, str) else lanes
        if unknown := set(lanes) - set(GROUPS):
            raise ValueError(
                f"lanes holds {min(unknown)!r}, but may hold only {GROUPS}."
            )
        end = self.end if end is None else end
        first = Lane("regions", self.names.chips[0], 0)
        spans = [
            span
            for span in self.spans
            if span.lane.group in lanes
            and (span.lane.group != "regions" or span.lane == first)
            and self.names.rank(span.lane.chip) < chips
            and span.end > start
            and span.start < end
        ]
        if not spans:
            raise ValueError(
                f"nothing happens on {lanes} from {start:,.0f} to {end:,.0f}."
            )
        return plots.draw(spans, self.names, self.headline, (start, end), ax)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return figures.as_output(self.plot(), repr(self))

    def export(self, path: str | PathLike[str]) -> None:
        """Write trace-event JSON, which ui.perfetto.dev opens."""
        microseconds, events = 1e6 / self.chip.clock_hz, []
        threads = itertools.count(100)  # Above every process's number.
        for lane, rows in stacked(self.spans, self.names).items():
            process = self.names.rank(lane.chip) + 1  # Perfetto reserves process 0.
            for row in rows:
                where = {"pid": process, "tid": next(threads)}
                events += [
                    {"ph": "M", "name": what, "args": {"name": name}, **where}
                    for what, name in [
                        ("process_name", self.names.chip(lane.chip)),
                        ("thread_name", self.names.lane(lane)),
                    ]
                ]
                for span in row:
                    # Whole nanoseconds, or rounding could make neighbours overlap.
                    a, b = (round(t * microseconds, 3) for t in (span.start, span.end))
                    events.append(
                        {
                            "ph": "X",
                            "name": _activity(span),
                            "cat": span.kind,
                            "ts": a,
                            "dur": round(b - a, 3),
                            "args": {"cycles": span.cycles, "at": str(span.site or "")},
                            **where,
                        }
                    )
        trace = {"traceEvents": events, "displayTimeUnit": "ns"}
        trace["otherData"] = {"prediction": repr(self)}  # type: ignore[assignment]
        # Perfetto would show an escaped arrow as its escape.
        Path(path).write_text(json.dumps(trace, ensure_ascii=False), encoding="utf-8")


def _activity(span: Span) -> str:
    wording = {
        "compute": "computing: {}",
        "wait": "waiting for {}",
        "blocked": "blocked: {}",
        "load": "load {}",
        "store": "store {}",
    }
    return wording.get(span.kind, "{}").format(span.label)


def _totals(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, cycles in items:
        totals[name] += cycles
    return dict(totals)
