"""Numbers from a lab as text: in a table for its reader, or quoted by its chapter."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns: the first to the left, the rest to the right."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    first, *rest = (max(map(len, column)) for column in zip(*lines, strict=True))
    for label, *cells in lines:
        aligned = (cell.rjust(width) for cell, width in zip(cells, rest, strict=True))
        print(label.ljust(first), *aligned, sep="  ")


def quote(**numbers: float) -> None:
    """Store numbers, unseen, for chapters to quote with the `glue:text` role.

    nbval compares them exactly, so round each to the digits that every CPU agrees on.
    """
    from IPython.display import display

    prefix = "application/papermill.record/"  # MyST-NB's format for hidden glue.
    for name, number in numbers.items():
        display(
            {prefix + "text/plain": repr(float(number))},
            metadata={"scrapbook": {"name": name, "mime_prefix": prefix}},
            raw=True,
        )
