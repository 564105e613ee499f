"""Finding the labs and their exercises."""

import re
from dataclasses import dataclass
from pathlib import Path

import nbformat

from common.lab import workbook

ROOT = Path(__file__).parents[2]
STEMS = sorted(path.stem for path in ROOT.glob("labs/*.ipynb"))


@dataclass
class Exercise:
    number: str
    position: int  # of the cell with the solution; its check is the next one


def read(stem):
    return nbformat.read(ROOT / "labs" / f"{stem}.ipynb", as_version=4)


def exercises(lab):
    found = []
    for position, cell in enumerate(lab.cells):
        if cell.cell_type == "code" and workbook.is_exercise(cell.source):
            check = re.match(
                r'with lab\.check\("([\d.]+)"\)', lab.cells[position + 1].source
            )
            assert check, f"no check follows cell {position}"
            found.append(Exercise(check[1], position))
    return found
