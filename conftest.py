"""What nbval needs to know about the labs."""

from importlib.util import find_spec

import pytest
from nbval.kernel import RunningKernel


def execute_and_count(self, cell_input, allow_stdin=None):
    """Number cells as Jupyter does, since error messages name cells."""
    return self.kc.execute(
        cell_input, store_history=True, allow_stdin=allow_stdin, stop_on_error=False
    )


RunningKernel.execute_cell_input = execute_and_count


def pytest_collection_modifyitems(items):
    if find_spec("triton") is None:
        for item in items:
            if "18_int4_gpu" in item.nodeid:
                item.add_marker(pytest.mark.skip("Triton exists only for Linux"))
