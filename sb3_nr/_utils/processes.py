"""Worker processes that exit with their parent, also if it is killed with SIGKILL."""

import os
import threading
import time
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from joblib import Parallel

_POLL_INTERVAL_S = 0.5


def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that terminates this process once its parent has exited.

    :param parent_pid: The parent's own `os.getpid()`. `os.getppid()` is wrong if the parent has exited already.
    """
    import psutil

    def monitor_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=monitor_parent, daemon=True).start()


def suppress_worker_restart_warning() -> None:
    """Silence loky's warning when it restarts a worker that has grown by 300 MB. No task is lost by that."""
    warnings.filterwarnings("ignore", "A worker stopped while some jobs were given", UserWarning)


def create_worker_pool(worker_count: int | None, prefer: Literal["processes", "threads"] = "processes") -> Parallel:
    """Create a `joblib.Parallel` whose worker processes exit with this process.

    :param worker_count: joblib's `n_jobs`. With 1, the calls run in this process.
    :param prefer: Whether the workers are processes or threads.
    """
    from joblib import Parallel

    suppress_worker_restart_warning()
    return Parallel(worker_count, prefer=prefer, initializer=exit_with_parent, initargs=(os.getpid(),))
