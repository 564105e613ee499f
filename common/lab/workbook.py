"""The reader's workbook: the labs with solutions blanked and outputs cleared."""

import re
from pathlib import Path

import nbformat

_SOLUTION = re.compile(
    r"^( *)### BEGIN SOLUTION\n(.*?)^ *### END SOLUTION$", re.MULTILINE | re.DOTALL
)
_FIGURE = re.compile(r"\]\(\.\./book/(figures/[^)]+)\)")
_CHAPTER_LINK = re.compile(r"\[([^\]]+)\]\(\.\./book/[^)]+\)")


def course_folder() -> Path:
    """The folder that holds `labs/` and `book/`: inside a wheel, or the checkout."""
    packaged = Path(__file__).parent / "course"
    return packaged if packaged.is_dir() else Path(__file__).parents[2]


def is_exercise(source: str) -> bool:
    """Whether a code cell holds a solution."""
    return _SOLUTION.search(source) is not None


def blanked(source: str) -> str:
    """A code cell with a blank in place of each solution."""
    return _SOLUTION.sub(
        r"\1raise lab.Unfilled  # Replace this with your code.", source
    )


def solved(source: str) -> str:
    """A code cell with its solutions, less the markers around them."""
    return _SOLUTION.sub(lambda match: match[2].removesuffix("\n"), source)


def for_reader(lab: nbformat.NotebookNode, solutions: bool) -> nbformat.NotebookNode:
    """A lab as a notebook that has not been run and that stands without the book."""
    cells = []
    for cell in lab.cells:
        tags = cell.metadata.get("tags", [])
        if "remove-cell" in tags:
            continue
        if cell.cell_type == "markdown":
            text = _CHAPTER_LINK.sub(r"\1", _FIGURE.sub(r"](\1)", cell.source))
            cells.append(nbformat.v4.new_markdown_cell(text))
        else:
            code = solved(cell.source) if solutions else blanked(cell.source)
            folded = (
                {"jupyter": {"source_hidden": True}} if "hide-input" in tags else {}
            )
            cells.append(nbformat.v4.new_code_cell(code, metadata=folded))
    return nbformat.v4.new_notebook(cells=cells, metadata=lab.metadata)


def write(folder: Path, solutions: bool = False) -> dict[str, bool]:
    """Write every lab into `folder`, and say of each whether it is new.

    A file that is already there is left alone, whatever it holds.
    """
    course = course_folder()
    is_new = {}
    for path in sorted((course / "labs").glob("*.ipynb")):
        lab = nbformat.read(path, as_version=4)
        for cell in lab.cells:
            for figure in _FIGURE.findall(cell.source):
                _create(folder / figure, (course / "book" / figure).read_bytes())
        notebook = nbformat.writes(for_reader(lab, solutions))
        is_new[path.name] = _create(folder / path.name, notebook.encode())
    return is_new


def _create(path: Path, content: bytes) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    except OSError:
        # Half a notebook would be kept for ever, as if it were the reader's work.
        path.unlink(missing_ok=True)
        raise
    return True
