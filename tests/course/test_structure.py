"""What every chapter and lab must have."""

import re
from xml.etree import ElementTree

import pytest
import yaml

from common.lab import workbook
from tests.course.labs import ROOT, STEMS, exercises, read

each_lab = pytest.mark.parametrize("stem", STEMS)


def test_chapters_and_labs_come_in_pairs():
    assert STEMS
    assert sorted(path.stem for path in ROOT.glob("book/[0-9]*.md")) == STEMS


def test_contents_list_each_chapter_and_then_its_lab():
    parts = yaml.safe_load((ROOT / "_toc.yml").read_text())["parts"]
    files = [entry["file"] for part in parts for entry in part["chapters"]]
    numbered = [file for file in files if re.search(r"/\d\d_", file)]
    assert numbered == [f"{side}/{stem}" for stem in STEMS for side in ("book", "labs")]


@each_lab
def test_every_cell_was_executed_in_order(stem):
    """nbval does not compare a cell that has no execution count."""
    cells = [cell for cell in read(stem).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))


@each_lab
def test_no_output_is_an_error_a_warning_or_a_path(stem):
    for cell in read(stem).cells:
        for output in cell.get("outputs", []):
            assert output.output_type != "error"
            assert output.get("name") != "stderr"
            assert not re.search(
                r"(?<![\w/])/(tmp|home|root|Users)/", output.get("text", "")
            )


@each_lab
def test_nbval_compares_nearly_every_cell(stem):
    cells = [cell for cell in read(stem).cells if cell.cell_type == "code"]
    tags = [tag for cell in cells for tag in cell.metadata.get("tags", [])]
    assert tags.count("nbval-ignore-output") <= len(cells) / 6
    assert not {"nbval-skip", "raises-exception"} & set(tags)
    assert not any("NBVAL" in cell.source for cell in cells)


@each_lab
def test_exercises_are_numbered_and_have_hints(stem):
    lab = read(stem)
    found = exercises(lab)
    assert len(found) >= 3
    for count, exercise in enumerate(found, start=1):
        assert exercise.number == f"{int(stem[:2])}.{count}"
        text = lab.cells[exercise.position - 1].source
        assert f"### Exercise {exercise.number}: " in text
        assert text.count("<summary>Hint") >= 2
        assert not lab.cells[exercise.position].outputs, "the book would drop them"


@each_lab
def test_the_workbook_gives_no_solution_away(stem):
    for cell in workbook.for_reader(read(stem), solutions=False).cells:
        assert "SOLUTION" not in cell.source
        assert "../book/" not in cell.source
        if cell.cell_type == "markdown":
            myst = r"\{\w+(:\w+)?\}`|^(```|:::)\{"
            assert not re.search(myst, cell.source, re.M), "JupyterLab knows no MyST"


@each_lab
def test_a_chapter_has_three_figures_with_alt_text(stem):
    chapter = (ROOT / "book" / f"{stem}.md").read_text()
    diagrams = re.findall(r"\{figure\} .*\n(.*)", chapter)
    assert all(option.startswith(":alt: ") for option in diagrams)
    assert len(diagrams) + chapter.count("{lab-figure}") >= 3


def test_every_diagram_is_valid_and_used():
    pages = [*ROOT.glob("book/**/*.md"), *ROOT.glob("labs/*.ipynb")]
    text = "".join(page.read_text() for page in pages)
    for diagram in ROOT.glob("book/figures/*.svg"):
        assert ElementTree.parse(diagram).getroot().get("viewBox")
        assert f"figures/{diagram.name}" in text
