"""Each subject loads only its own framework, and a missing model is one sentence."""

import os
import subprocess
import sys

import pytest


def python(script, **env):
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=240,
    )
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("module", "loads"),
    [("lab", []), ("tpu", ["jax"]), ("fp8", ["torch"]), ("int4", ["torch"])],
)
def test_what_an_import_loads(module, loads):
    heavy = ["jax", "matplotlib", "torch", "transformers"]
    script = (
        f"import sys, common.{module}; print([m for m in {heavy} if m in sys.modules])"
    )
    assert python(script) == f"{loads}\n"


def test_no_model_and_no_network(tmp_path):
    script = """
from common import lab
try:
    lab.smollm2()
except lab.BriefError as error:
    print(error)
"""
    said = python(script, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert (
        said.startswith("This lab needs HuggingFaceTB/SmolLM2")
        and said.count("\n") == 1
    )
