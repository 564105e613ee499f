"""One look for every figure in the course."""

import base64
import io
from typing import Any

#: Okabe and Ito's palette, which survives colour blindness. A colour keeps its
#: meaning through the whole book, in diagrams too.
COLORS = {
    "load": "#0072B2",  # bytes on their way in; also the first series of a plot
    "compute": "#E69F00",  # arithmetic; also the second series
    "store": "#009E73",  # bytes on their way out; also the third series
    "link": "#CC79A7",  # bytes between chips
    "wait": "#C4C9CF",  # idle time, and whatever is only there for comparison
    "fault": "#D55E00",  # blocked, clipped or wrong
    "ink": "#22272E",  # text, and published or exact values
}

# Six inches across with 11-point text can still be read on a phone.
_WIDTH_INCHES = 6.0
_DOTS_PER_INCH = 200
_STYLE = {
    "font.size": 11,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": "cycler(color={})".format(
        [COLORS[name] for name in ("load", "compute", "store", "link", "fault")]
    ),
    "grid.color": "#E4E7EB",
    "legend.frameon": False,
    "lines.linewidth": 2,
    "figure.facecolor": "white",
}


def figure(
    nrows: int = 1, ncols: int = 1, *, height: float = 3.2, **options: Any
) -> tuple[Any, Any]:
    """`plt.subplots` in the course's style; `height` is in inches."""
    import matplotlib.pyplot as plt

    plt.rcParams.update(_STYLE)  # type: ignore[arg-type]
    size = (_WIDTH_INCHES, height)
    return plt.subplots(nrows, ncols, figsize=size, layout="constrained", **options)


def as_output(fig: Any, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Close `fig`, and return it as the data and metadata of a notebook output."""
    import matplotlib.pyplot as plt

    png = io.BytesIO()
    fig.savefig(png, format="png", dpi=_DOTS_PER_INCH)
    plt.close(fig)
    data = {"image/png": base64.b64encode(png.getvalue()).decode(), "text/plain": alt}
    return data, {"image/png": {"width": 600, "alt": alt}}


def show(fig: Any, name: str, alt: str) -> None:
    """Display `fig` with `alt` as its alt text. A chapter can show it by `name`."""
    from IPython.display import display

    data, metadata = as_output(fig, alt)
    display(data, metadata={**metadata, "figure": name}, raw=True)
