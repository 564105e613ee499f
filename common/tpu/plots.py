"""Drawing a timeline with matplotlib."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from common.lab import figures
from common.lab.figures import COLORS
from common.tpu.spans import Names, Span, stacked

#: For each kind of span, its entry in the legend and its colour.
_LOOKS = {
    "compute": ("compute", COLORS["compute"]),
    "wait": ("wait", COLORS["wait"]),
    "load": ("load", COLORS["load"]),
    "store": ("store", COLORS["store"]),
    "copy": ("VMEM copy", "#56B4E9"),
    "link": ("between chips", COLORS["link"]),
    "blocked": ("blocked", COLORS["fault"]),
    "overhead": ("overhead", COLORS["ink"]),
    "region": (None, "#E4E7EB"),
}
_CHARACTERS_ACROSS = 62  # of 9-point text, over the width of the axes
_MAX_HEIGHT = 3  # The rows of a crowded lane are squeezed into this many.


def draw(
    spans: Sequence[Span],
    names: Names,
    title: str,
    window: tuple[float, float],
    ax: Any,
) -> Any:
    """One row a lane. A copy is pale until its bytes begin to move."""
    lanes = stacked(spans, names)
    heights = [min(len(rows), _MAX_HEIGHT) for rows in lanes.values()]
    if ax is None:
        _, ax = figures.figure(height=1.45 + 0.25 * sum(heights) + 0.06 * len(lanes))

    top, ticks = 0.0, []
    for rows, height in zip(lanes.values(), heights, strict=True):
        for count, row in enumerate(rows):
            step = height / len(rows)
            _draw_row(ax, row, top + count * step, step, window)
        ticks.append(top + height / 2)
        top += height + 0.25
    ax.set_yticks(ticks, [names.lane(lane) for lane in lanes], fontsize=10)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.set(xlim=window, ylim=(top, -0.1), xlabel="cycles", title=title)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.locator_params(axis="x", nbins=5)
    visible = (window[1] - window[0]) / 500
    _legend(
        ax.figure, {s.kind for s in spans if s.cycles > visible or s.kind != "overhead"}
    )
    return ax.figure


def _draw_row(
    ax: Any, row: list[Span], top: float, height: float, window: tuple[float, float]
) -> None:
    width = window[1] - window[0]
    bars: dict[tuple[str, float], list[tuple[float, float]]] = defaultdict(list)
    for span in row:
        flowing = span.start if span.flowing is None else span.flowing
        if flowing > span.start:
            bars[span.kind, 0.35].append((span.start, flowing - span.start))
        bars[span.kind, 1.0].append((flowing, span.end - flowing))
        left, right = max(span.start, window[0]), min(span.end, window[1])
        fits = (right - left) / width * _CHARACTERS_ACROSS > len(span.label) + 1
        if fits and height == 1 and span.kind in ("region", "link", "blocked"):
            ax.text(
                (left + right) / 2,
                top + height / 2,
                span.label,
                ha="center",
                va="center",
                fontsize=9,
                parse_math=False,  # A region's name is text, whatever it holds.
            )
    for (kind, alpha), extents in bars.items():
        # A white edge parts neighbours, but would hide bars that are thinner than it.
        edges = [0.6 if cycles > width / 100 else 0 for _, cycles in extents]
        ax.broken_barh(
            extents,
            (top + 0.06 * height, 0.88 * height),
            facecolor=(_LOOKS[kind][1], alpha),
            edgecolor="white",
            linewidth=edges,
        )


def _legend(fig: Any, kinds: set[str]) -> None:
    """One legend for the figure, even if several timelines are drawn on it."""
    from matplotlib.patches import Patch

    shown = {text.get_text() for legend in fig.legends for text in legend.get_texts()}
    fig.legends.clear()
    handles = [
        Patch(color=color, label=label)
        for kind, (label, color) in _LOOKS.items()
        if label and (kind in kinds or label in shown)
    ]
    fig.legend(
        handles=handles,
        loc="outside lower center" if fig.get_constrained_layout() else "lower center",
        ncols=len(handles) or 1,
        fontsize=9,
        handlelength=1,
        columnspacing=1,
    )
