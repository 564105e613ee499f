"""The options that kernels are compiled with."""

import re
import subprocess
import sys

import numpy as np

from common import cpu

# Numba has nowhere to cache a function that has no file, as on a read-only install.
SOURCE = """
def total(x):
    result = np.float32(0)
    for k in range(len(x)):
        result += x[k]
    return result, np.isnan(result)
"""


def compile_total():
    names = {"np": np}
    exec(SOURCE, names)
    return cpu.kernel()(names["total"])


def test_a_sum_is_vectorised():
    total = compile_total()
    assert total(np.arange(100, dtype=np.float32)) == (4950, False)
    assert re.search(r"fadd .*x float>", total.inspect_llvm(total.signatures[0]))


def test_nan_is_not_assumed_away():
    x = np.ones(100, np.float32)
    x[70] = np.nan
    assert compile_total()(x)[1]


def double(x):
    return 2 * x


def test_compiled_code_is_loaded_from_disk_the_second_time():
    first, second = cpu.kernel()(double), cpu.kernel()(double)
    assert first(21) == second(21) == 42
    assert sum(second.stats.cache_hits.values()) == 1


def test_a_change_to_a_neighbouring_file_compiles_again(tmp_path):
    (tmp_path / "main.py").write_text(
        "from common import cpu\n"
        "from neighbour import N\n"
        "print(cpu.kernel()(lambda: N)())\n"
    )
    for number in 1, 22:
        (tmp_path / "neighbour.py").write_text(f"N = {number}")
        printed = subprocess.check_output([sys.executable, tmp_path / "main.py"])
        assert int(printed) == number
