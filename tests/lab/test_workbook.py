"""The `bytes-in-flight workbook` command."""

import re

import nbformat
import pytest

from common.lab import cli
from tests.course.labs import STEMS


@pytest.mark.parametrize("solutions", [False, True])
def test_it_writes_every_lab_with_its_pictures(tmp_path, solutions):
    folder = tmp_path / "mon cahier d'été"
    cli.main(["workbook", str(folder), *["--solutions"] * solutions])
    assert sorted(path.stem for path in folder.glob("*.ipynb")) == STEMS
    for path in folder.glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        nbformat.validate(notebook)
        text = "\n".join(cell.source for cell in notebook.cells)
        assert ("Replace this with your code" in text) != solutions
        assert not any(cell.get("outputs") for cell in notebook.cells)
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                links = re.findall(r"\]\((?!https://)([^)#]+)", cell.source)
                assert all((folder / link).exists() for link in links), links


@pytest.mark.parametrize("work", [b"my answers", b""])
def test_it_never_overwrites(tmp_path, capsys, work):
    mine = tmp_path / f"{STEMS[0]}.ipynb"
    mine.write_bytes(work)
    cli.main(["workbook", str(tmp_path), "--solutions"])
    assert mine.read_bytes() == work
    assert f"kept  {mine}" in capsys.readouterr().out
    assert (tmp_path / f"{STEMS[1]}.ipynb").exists()


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SystemExit, match="Cannot write the workbook"):
        cli.main(["workbook", str(tmp_path / "file")])
    assert (tmp_path / "file").read_text() == "mine"
