"""A change to the library makes the lab that depends on it fail under nbval."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.course.labs import ROOT


@pytest.mark.parametrize(
    ("stem", "file", "right", "wrong"),
    [
        ("03_dma_regions", "tpu/chips.py", "CopyCost(483.6,", "CopyCost(485.6,"),
        (
            "08_flow_ordering",
            "tpu/chips.py",
            "link_buffer_kib=72",
            "link_buffer_kib=80",
        ),
        ("11_delayed_scaling", "fp8/formats.py", "fn, 448.0", "fn, 240.0"),
        ("14_int4_gemm", "int4/layout.py", "CODE_MAX = 7", "CODE_MAX = 6"),
    ],
)
def test_a_changed_constant_fails_its_lab(tmp_path, stem, file, right, wrong):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    shutil.copy(ROOT / "labs" / f"{stem}.ipynb", tmp_path)
    shutil.copy(ROOT / "conftest.py", tmp_path)
    changed = tmp_path / "common" / file
    source = changed.read_text(encoding="utf-8")
    assert source.count(right) == 1
    changed.write_text(source.replace(right, wrong), encoding="utf-8")

    command = ["-m", "pytest", "-qx", "--nbval", "--nbval-current-env", f"{stem}.ipynb"]
    done = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "1 failed" in done.stdout
    assert "Cell outputs differ" in done.stdout or "CheckFailed" in done.stdout
