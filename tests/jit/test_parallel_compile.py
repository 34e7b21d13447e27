"""A first compile that is divided among processes."""

import os
import subprocess
import sys

import pytest

# Compiling a kernel writes `<kernel>.<process id>.pid`, and waits for the other kernel's file, so that neither process
# can finish early and take both.
KERNELS_SOURCE = """
import os, pathlib, time
from numba.extending import overload
from sb3_nr._jit.decorators import kernel

def record_compile(name):
    pass

@overload(record_compile, prefer_literal=True)
def write_pid_file(name):
    pathlib.Path(f"{name.literal_value}.{os.getpid()}.pid").touch()
    for _ in range(600):
        if len(list(pathlib.Path().glob("*.pid"))) < 2:
            time.sleep(0.1)
    return lambda name: None

@kernel
def double(number):
    record_compile("double")
    return 2 * number

@kernel
def square(number):
    record_compile("square")
    return number * number
"""
SCRIPT = """
from kernels import double, square
from sb3_nr._jit.parallel_compile import compile_in_parallel

compile_in_parallel((double, (1,)), (square, (1,)))
print(double(3), square(3))
"""


@pytest.mark.skipif(os.process_cpu_count() == 1, reason="needs two cores")
def test_two_kernels_compile_once_each_in_two_processes(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS_SOURCE)
    for _ in range(2):
        command = [sys.executable, "-c", SCRIPT]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        kernel_names, process_ids = zip(*sorted(path.stem.split(".") for path in tmp_path.glob("*.pid")), strict=True)
        assert result.stdout == "6 9\n"
        assert kernel_names == ("double", "square")
        assert len(set(process_ids)) == 2
