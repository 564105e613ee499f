"""Every check rejects the blank and likely wrong answers, and takes the solution."""

import tomllib

import nbformat
import pytest
from nbclient import NotebookClient

from common.lab import workbook
from tests.course.labs import ROOT, STEMS, exercises, read


def attempts(exercise, solution, mistakes):
    """(answer, what its check must say), with the right answer last."""
    yield (
        workbook.blanked(solution),
        f"Exercise {exercise.number} is not filled in yet.",
    )
    for mistake in mistakes:
        assert solution.count(mistake["right"]) == 1, mistake["why"]
        yield solution.replace(mistake["right"], mistake["wrong"]), mistake["says"]
    yield solution, None


@pytest.mark.parametrize("stem", STEMS)
def test_checks_tell_wrong_answers_from_right(stem, tmp_path):
    """One run of the lab as a reader gets it, trying every answer on the way."""
    lab = read(stem)
    listed = (ROOT / "tests/course/wrong_answers" / f"{stem}.toml").read_text()
    mistakes = tomllib.loads(listed)

    cells, verdicts, done = [], [], 0
    for exercise in exercises(lab):
        cells += lab.cells[done : exercise.position]
        solution, check = lab.cells[exercise.position : exercise.position + 2]
        for answer, verdict in attempts(
            exercise, solution.source, mistakes.pop(exercise.number)
        ):
            tags = ["raises-exception"] if verdict else []
            cells.append(nbformat.v4.new_code_cell(answer))
            cells.append(
                nbformat.v4.new_code_cell(check.source, metadata={"tags": tags})
            )
            verdicts.append((cells[-1], answer, verdict))
        done = exercise.position + 2
    assert not mistakes, "wrong answers for exercises that do not exist"

    lab.cells = [c for c in cells if "remove-cell" not in c.metadata.get("tags", [])]
    NotebookClient(lab, timeout=300, coalesce_streams=True).execute(cwd=tmp_path)

    for check, answer, verdict in verdicts:
        # JAX may complain of an earlier answer whenever that is garbage collected.
        last = [out for out in check.outputs if out.get("name") != "stderr"][-1]
        if verdict is None:
            assert last.text.endswith(": correct.\n")
        else:
            assert last.get("ename") == "CheckFailed", f"this passed:\n{answer}"
            assert verdict in last.evalue
            assert len(last.traceback) == 1
