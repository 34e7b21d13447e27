"""Worker processes exit when their parent is killed."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

TIMEOUT_S = 60
# `block` writes a file and then sleeps. Compiling either kernel calls it.
MODULE_SOURCE = """
import os, pathlib, time
from numba.extending import overload
from sb3_nr._jit.decorators import kernel

def block(*arguments):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(600)

def block_compile():
    pass

overload(block_compile)(lambda: block())

@kernel
def first_kernel():
    block_compile()

@kernel
def second_kernel():
    block_compile()
"""
SCRIPTS = {
    "pool": """
from joblib import delayed
from sb3_nr._utils.processes import create_worker_pool
create_worker_pool(2)(delayed(block)() for _ in range(2))
""",
    "campaign": """
from sb3_nr.evaluation.campaign import Campaign, Job
Campaign("out", workers=2).run([Job(name, block, {}) for name in "ab"])
""",
    "compile": """
from sb3_nr._jit.parallel_compile import compile_in_parallel
compile_in_parallel((first_kernel, ()), (second_kernel, ()))
""",
}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(os.process_cpu_count() == 1, reason="needs two cores")
@pytest.mark.parametrize("script_name", SCRIPTS)
def test_no_child_process_survives_sigkill(script_name, tmp_path):
    (tmp_path / "blocking.py").write_text(MODULE_SOURCE)
    command = [sys.executable, "-c", f"from blocking import *\n{SCRIPTS[script_name]}"]
    parent = psutil.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
    children = []
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        children = parent.children(recursive=True)
        assert children
        parent.kill()
        wait_until(lambda: not any(map(is_alive, children)))
    finally:
        for process in filter(is_alive, [parent, *children]):
            process.kill()
        parent.wait()
