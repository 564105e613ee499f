"""Makes nbval number a lab's cells as Jupyter does, since error messages name cells."""

from nbval.kernel import RunningKernel


def execute_and_count(self, cell_input, allow_stdin=None):
    return self.kc.execute(
        cell_input, store_history=True, allow_stdin=allow_stdin, stop_on_error=False
    )


RunningKernel.execute_cell_input = execute_and_count
