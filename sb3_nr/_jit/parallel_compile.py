"""Divides the first compile of a run's kernels among processes, which exchange the results through numba's cache."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

from numba import typeof

from sb3_nr._jit.numba_internals import is_cache_miss, log_compile_notice
from sb3_nr._utils.files import name_path_on_full_disk
from sb3_nr._utils.processes import exit_with_parent

_NO_TIMEOUT_S = -1  # filelock's value for waiting indefinitely


class _CompileJob(NamedTuple):
    module_name: str
    kernel_name: str
    signature: tuple[Any, ...]

    def compile_or_load(self, timeout_s: float) -> None:
        """Compile the kernel, or load it from the cache once the process that holds its lock has compiled it."""
        from filelock import FileLock  # slow to import, and only a first run needs it

        kernel = getattr(import_module(self.module_name), self.kernel_name)
        lock_path = os.path.join(kernel.stats.cache_path, f"{self.module_name}.{self.kernel_name}.lock")
        with FileLock(lock_path, timeout_s):
            kernel.compile(self.signature)


def compile_in_parallel(*calls: tuple[Any, tuple[Any, ...]]) -> None:
    """Compile the kernels that are not cached yet. A worker process takes some over, as do other runs that start.

    :param calls: Pairs of a module-level kernel and the arguments with which it will be called.
    """
    jobs = []
    for kernel, arguments in calls:
        if not getattr(kernel, "signatures", True):  # a plain function has none, under NUMBA_DISABLE_JIT
            signature = tuple(map(typeof, arguments))
            if is_cache_miss(kernel, signature):
                jobs.append(_CompileJob(kernel.__module__, kernel.__name__, signature))
    if not jobs:
        return
    log_compile_notice()
    # This process starts with the first job, and the worker with the last.
    with _start_worker(list(reversed(jobs[1:]))):
        _run_unlocked_jobs(jobs)
        for job in jobs:
            job.compile_or_load(_NO_TIMEOUT_S)


def _run_unlocked_jobs(jobs: list[_CompileJob]) -> None:
    for job in jobs:
        with suppress(TimeoutError):
            job.compile_or_load(timeout_s=0)


@contextmanager
def _start_worker(jobs: list[_CompileJob]) -> Iterator[None]:
    """Run jobs in another process until the context ends. If that process fails, the caller compiles them itself."""
    if not jobs or os.process_cpu_count() == 1:
        yield
        return
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with name_path_on_full_disk(tempfile.gettempdir()), tempfile.TemporaryFile() as job_file:
        pickle.dump(jobs, job_file)
        job_file.seek(0)
        worker = subprocess.Popen(command, stdin=job_file, stderr=subprocess.DEVNULL, env=environment)
    with worker:
        try:
            yield
        finally:
            worker.kill()


if __name__ == "__main__":
    exit_with_parent(int(sys.argv[1]))
    _run_unlocked_jobs(pickle.load(sys.stdin.buffer))
