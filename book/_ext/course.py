"""For Sphinx: turns labs into pages, and lends their figures to chapters."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from docutils.parsers.rst.directives.images import Figure
from sphinx.application import Sphinx

from common.lab import workbook


def as_page(cell: nbformat.NotebookNode) -> Iterator[nbformat.NotebookNode]:
    """The cells that stand for one cell of a lab in the book."""
    if cell.cell_type == "code" and workbook.is_exercise(cell.source):
        yield nbformat.v4.new_markdown_cell(
            f"```python\n{workbook.blanked(cell.source)}\n```\n\n"
            '<details class="solution"><summary>Solution</summary>\n\n'
            f"```python\n{workbook.solved(cell.source)}\n```\n\n</details>"
        )
        return
    options = {
        "code_prompt_show": "Show the supporting code",
        "code_prompt_hide": "Hide the supporting code",
    }
    cell.metadata["mystnb"] = options
    for output in cell.get("outputs", []):
        if image := output.get("metadata", {}).get("image/png"):
            cell.metadata["mystnb"]["image"] = {"alt": image["alt"]}
    yield cell


def fold_solutions(app: Sphinx, docname: str, source: list[str]) -> None:
    if docname.startswith("labs/"):
        lab = nbformat.reads(source[0], as_version=4)
        lab.cells = [shown for cell in lab.cells for shown in as_page(cell)]
        source[0] = nbformat.writes(lab)


class LabFigure(Figure):
    """`{lab-figure} NAME`: what this chapter's lab drew with `lab.show(fig, NAME)`.

    `STEM/NAME` takes it from another lab.
    """

    def run(self) -> Any:
        env = self.state.document.settings.env
        stem, _, name = self.arguments[0].rpartition("/")
        path = Path(env.srcdir, "labs", f"{stem or Path(env.docname).name}.ipynb")
        for cell in nbformat.read(path, as_version=4).cells:
            for output in cell.get("outputs", []):
                if output.get("metadata", {}).get("figure") == name:
                    png = output.data["image/png"]
                    self.arguments[0] = f"data:image/png;base64,{png}"
                    self.options["alt"] = output.metadata["image/png"]["alt"]
                    return super().run()
        raise self.error(f"{path.name} shows no figure named {name}")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", fold_solutions)
    app.add_directive("lab-figure", LabFigure)
    return {"parallel_read_safe": True}
