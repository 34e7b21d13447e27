"""Run a campaign's tasks in processes on this machine, or on a Ray cluster."""

import concurrent.futures
import logging
import os
import shutil
import signal
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import write_atomically
from sb3_nr._utils.processes import exit_with_parent, suppress_worker_restart_warning
from sb3_nr.evaluation.campaign.cache_key import compute_source_digest
from sb3_nr.evaluation.campaign.jobs import RESULT_FILE, Failure, Task
from sb3_nr.evaluation.campaign.user_modules import list_python_files

#: Yields (task, failure) once a task's output is in its directory, and None after each polling interval.
TaskEvents = Generator[tuple[Task, Failure | None] | None]

_POLL_INTERVAL_S = 0.5
_CONNECT_TIMEOUT_S = 10
_CONNECT_RETRIES = 3
_RAY_CLIENT_PORT = 10001  # Ray's default
# Enough to keep the cores busy and an autoscaler growing. The cost of `ray.wait` grows with the tasks in flight.
_MAX_QUEUED_RAY_TASKS = 100
_CRASH_FAILURE = Failure("its process crashed or was killed, perhaps for lack of memory")
# With one thread each, workers do not compete for cores, and sums do not depend on the number of workers.
_SINGLE_THREAD_ENVIRONMENT = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}


def _initialize_worker(parent_pid: int) -> None:
    # The zoo treats either signal as the end of training, which would store a half-trained model as finished.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    os.dup2(2, 1)  # redirect standard output, which is reserved for the command's result, to standard error
    exit_with_parent(parent_pid)


@contextmanager
def _ignore_sigint() -> Iterator[None]:
    """Ignore SIGINT. A worker started in the block inherits this, and so prints no traceback while it imports."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set a handler
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def run_locally(
    tasks: Sequence[Task], create_directory: Callable[[Task], Path], worker_count: int | None
) -> TaskEvents:
    """Run tasks in local processes. Each has its own executor, so that a crash fails only the task that caused it.

    :param tasks: The tasks, in the order in which to start them.
    :param create_directory: Creates and returns a task's output directory.
    :param worker_count: Number of processes. Default: one per core.
    """
    from joblib import cpu_count
    from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

    suppress_worker_restart_warning()
    pending = deque(tasks)
    running: dict[concurrent.futures.Future[Failure | None], tuple[Task, ProcessPoolExecutor]] = {}
    executors = []

    def submit_next_task(executor: ProcessPoolExecutor | None) -> None:
        if not pending:
            return
        task = pending.popleft()
        starts_process = executor is None  # an executor starts its process with its first task
        if executor is None:
            executor = ProcessPoolExecutor(
                1, initializer=_initialize_worker, initargs=(os.getpid(),), env=_SINGLE_THREAD_ENVIRONMENT
            )
            executors.append(executor)
        with _ignore_sigint() if starts_process else nullcontext():
            future = executor.submit(task.run, create_directory(task), task.files)
        running[future] = (task, executor)

    try:
        for _ in range(min(worker_count or cpu_count(), len(tasks))):
            submit_next_task(None)
        while running:
            for future in concurrent.futures.wait(running, _POLL_INTERVAL_S, concurrent.futures.FIRST_COMPLETED).done:
                task, executor = running.pop(future)
                if isinstance(future.exception(), BrokenProcessPool):
                    submit_next_task(None)
                    yield task, _CRASH_FAILURE
                else:
                    submit_next_task(executor)
                    yield task, future.result()
            yield None
    finally:
        for executor in executors:
            executor.shutdown(kill_workers=True)


def run_on_ray(
    tasks: Sequence[Task], create_directory: Callable[[Task], Path], worker_count: int | None, address: str
) -> TaskEvents:
    """Run tasks on a Ray cluster. Inputs travel as Ray's working directory, and output through its object store.

    :param tasks: The tasks, in the order in which to start them.
    :param create_directory: Creates and returns a task's output directory.
    :param worker_count: Maximum number of tasks in flight. Default: enough for all cores of the cluster.
    :param address: Address of the cluster, as for `ray.init`.
    """
    try:
        import ray
    except ImportError as error:
        raise InputError('Ray is not installed: run `pip install ".[ray]"` in a clone of sb3-nr') from error
    if ray.is_initialized():
        raise InputError("a campaign makes its own connection to Ray, to upload its files: call ray.shutdown() first")

    with tempfile.TemporaryDirectory() as upload_directory:
        _copy_inputs(tasks, Path(upload_directory))
        try:
            try:
                _check_ray_address(address)
                _connect_to_ray(ray, address, {"working_dir": upload_directory, "env_vars": _SINGLE_THREAD_ENVIRONMENT})
            except (OSError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(f"cannot use the Ray cluster at {address!r}: {error}") from error
            yield from _dispatch_to_ray(ray, tasks, create_directory, worker_count)
        finally:
            ray.shutdown()


def _copy_inputs(tasks: Sequence[Task], upload_directory: Path) -> None:
    """Copy the tasks' files, and the Python files that their modules can import from the same directories."""
    files = {name: path for task in tasks for name, path in task.files.items()}
    source_directories = set()
    for task in tasks:
        for root in task.import_roots:
            source_directories.add((root, root))
            # A namespace package need not have a Python file at each level, so start from each module too.
            source_directories.update(
                (root, path.parent) for name, path in task.files.items() if path == root / name and path.suffix == ".py"
            )
    for root, directory in sorted(source_directories):
        for path in list_python_files(directory):
            files.setdefault(path.relative_to(root).as_posix(), path)
    for name, path in files.items():
        (upload_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, upload_directory / name)


def _check_ray_address(address: str) -> None:
    """Fail fast: Ray retries a wrong address for minutes, and cannot use the head's port from outside the cluster."""
    import psutil

    head = urlsplit(address if "://" in address else f"//{address}")
    if not head.port:  # `auto` has none
        return
    socket.create_connection((head.hostname, head.port), _CONNECT_TIMEOUT_S).close()
    process_names = (process.info["name"] or "" for process in psutil.process_iter(["name"]))
    if not head.scheme and not any(name.startswith("raylet") for name in process_names):
        raise ValueError(
            f"this machine is not a node of the cluster: run on one, or use ray://{head.hostname}:{_RAY_CLIENT_PORT}"
        )


def _connect_to_ray(ray: Any, address: str, runtime_env: dict[str, Any]) -> None:
    for retry_count in range(_CONNECT_RETRIES + 1):
        try:
            ray.init(address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
            return
        except ConnectionAbortedError:  # the server of Ray's client can die as it forks (ray-project/ray#63202)
            if retry_count == _CONNECT_RETRIES:
                raise
            ray.shutdown()


def _dispatch_to_ray(
    ray: Any, tasks: Sequence[Task], create_directory: Callable[[Task], Path], worker_count: int | None
) -> TaskEvents:
    remote_function = ray.remote(num_cpus=1)(_run_on_ray_worker)
    source_digest = compute_source_digest()
    pending = deque(tasks)
    running: dict[Any, Task] = {}  # by Ray's object reference
    while pending or running:
        max_in_flight = worker_count or ray.cluster_resources().get("CPU", 0) + _MAX_QUEUED_RAY_TASKS
        while pending and len(running) < max_in_flight:
            task = pending.popleft()
            running[remote_function.remote(task, source_digest)] = task
        finished_references, _ = ray.wait(list(running), timeout=_POLL_INTERVAL_S)
        for reference in finished_references:
            task = running.pop(reference)
            try:
                failure, output_files = ray.get(reference)
            except ray.exceptions.RayError as error:
                failure = Failure(f"Ray could not run it: {error}")
                output_files = {}
            _write_output_files(create_directory(task), output_files)
            yield task, failure
        yield None


def _run_on_ray_worker(task: Task, expected_source_digest: str) -> tuple[Failure | None, dict[str, bytes]]:
    """Run a task, and return its failure and the content of its output files by relative path."""
    if compute_source_digest() != expected_source_digest:
        return Failure("the Ray worker has another revision of sb3-nr: install the same one on every node"), {}
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        failure = task.run(directory, {name: Path(name).absolute() for name in task.files})
        paths = [path for path in directory.rglob("*") if path.is_file()]
        return failure, {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _write_output_files(directory: Path, output_files: dict[str, bytes]) -> None:
    # The result file goes last, since it marks the job as finished.
    for name in sorted(output_files, key=lambda name: name == RESULT_FILE):
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(output_files[name])
