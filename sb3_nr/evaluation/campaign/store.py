"""The directories that hold the output of a campaign's jobs."""

import importlib
import json
import shutil
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from sb3_nr._utils.files import lock_directory
from sb3_nr.evaluation.campaign.cache_key import compute_file_digest
from sb3_nr.evaluation.campaign.jobs import LOG_FILE, PROGRESS_FILE, RESULT_FILE, Task
from sb3_nr.evaluation.campaign.user_modules import resolve_module_file

_RANDOM_SUFFIX_LENGTH = 8  # hexadecimal digits
_ATTEMPT_LOCK_FILE = ".running"


class ResultStore:
    """Gives each attempt at a job its own directory, which is renamed atomically once it holds the result.

    Several campaigns may share the directories. Each locks its running attempts, so that no other deletes them.

    :param output_directory: The jobs' directories are in its subdirectory `jobs`, which is created if necessary.
    """

    def __init__(self, output_directory: Path) -> None:
        self._root = output_directory.absolute() / "jobs"
        self._root.mkdir(parents=True, exist_ok=True)
        self._running_attempts: dict[Path, BaseFileLock] = {}
        self._values: dict[str, Any] = {}  # by `Task.directory_name`
        self._attempts: defaultdict[str, list[Path]] = defaultdict(list)  # by `Task.directory_name`
        with lock_directory(self._root.parent):
            for attempt in self._root.glob("*.unfinished-*"):
                if not _is_running(attempt):
                    self._attempts[attempt.stem].append(attempt)
        self._module_files: dict[str, Path | None] = {}
        importlib.invalidate_caches()  # so that module names resolve against the current directory listings

    def get_directory(self, task: Task) -> Path:
        """Return the directory that holds a task's output once it has succeeded.

        :param task: The task.
        """
        return self._root / task.directory_name

    def get_last_attempt(self, task: Task) -> Path:
        """Return the directory of the latest attempt at a task that has not succeeded.

        :param task: The task.
        """
        return self._attempts[task.directory_name][-1]

    def get_value(self, task: Task) -> Any:
        """Return the stored return value of a task's function.

        :param task: A task that has succeeded.
        """
        return self._values[task.directory_name]

    def restore_result(self, task: Task) -> bool:
        """Look for a stored result that can be reused, and return whether there is one.

        :param task: The task.
        """
        # An attempt holds a result if the campaign was killed just as the job ended.
        with lock_directory(self._root.parent):
            for directory in (self.get_directory(task), *self._attempts[task.directory_name]):
                if self._has_reusable_result(task, directory):
                    self._commit_attempt(task, directory)
                    return True
        return False

    def begin_attempt(self, task: Task) -> Path:
        """Create and return the output directory for a run of a task.

        :param task: The task.
        """
        attempt = _add_unique_suffix(self.get_directory(task), "unfinished")
        lock = FileLock(attempt / _ATTEMPT_LOCK_FILE)
        with lock_directory(self._root.parent):
            attempt.mkdir()
            lock.acquire()
        self._attempts[task.directory_name].append(attempt)
        self._running_attempts[attempt] = lock
        return attempt

    def end_attempt(self, task: Task, succeeded: bool) -> None:
        """Record the end of a task's latest attempt.

        :param task: The task.
        :param succeeded: Whether the attempt's directory holds a result, and so becomes the task's directory.
        """
        attempt = self.get_last_attempt(task)
        with lock_directory(self._root.parent):
            self._running_attempts.pop(attempt).release()
            if succeeded:
                self._commit_attempt(task, attempt)

    def close(self) -> None:
        """Release the attempts that have not ended, so that the next campaign can restore or delete them."""
        while self._running_attempts:
            self._running_attempts.popitem()[1].release()

    def sum_running_progress(self) -> float:
        """Return the sum of the completed fractions that the running jobs have reported."""
        total = 0.0
        for attempt in self._running_attempts:
            with suppress(OSError, ValueError):  # not reported yet, or being rewritten
                total += float((attempt / PROGRESS_FILE).read_text())
        return total

    def _has_reusable_result(self, task: Task, directory: Path) -> bool:
        if not task.is_reusable:
            return False
        try:
            module_digests = _read_result(directory)["module_digests"]
            return all(self._is_module_unchanged(name, digest) for name, digest in module_digests.items())
        except OSError, ValueError, KeyError:  # missing or truncated
            return False

    def _is_module_unchanged(self, module_name: str, digest: str | None) -> bool:
        # Resolving the name again also detects a new module that shadows the old one.
        if module_name not in self._module_files:
            self._module_files[module_name] = resolve_module_file(module_name)
        path = self._module_files[module_name]
        return path is not None and compute_file_digest(path) == digest

    def _commit_attempt(self, task: Task, attempt: Path) -> None:
        """Make `attempt` the task's directory, and delete the other attempts."""
        directory = self.get_directory(task)
        # Another campaign with the same output directory may have stored the result first.
        if attempt != directory and not self._has_reusable_result(task, directory):
            if directory.exists():
                _discard_outdated_output(directory)
            (attempt / _ATTEMPT_LOCK_FILE).unlink(missing_ok=True)
            attempt.rename(directory)
        # The value is read under the lock, since another campaign may replace a result that is not reusable.
        self._values[task.directory_name] = _read_result(directory)["value"]
        for other_attempt in self._attempts.pop(task.directory_name, ()):
            shutil.rmtree(other_attempt, ignore_errors=True)


def _is_running(attempt: Path) -> bool:
    """Return whether a campaign holds the lock of `attempt`."""
    with suppress(TimeoutError), FileLock(attempt / _ATTEMPT_LOCK_FILE, timeout=0):
        return False
    return True


def _read_result(directory: Path) -> dict[str, Any]:
    return json.loads((directory / RESULT_FILE).read_text(encoding="utf-8"))


def _add_unique_suffix(directory: Path, state: str) -> Path:
    return directory.with_suffix(f".{state}-{uuid.uuid4().hex[:_RANDOM_SUFFIX_LENGTH]}")


def _discard_outdated_output(directory: Path) -> None:
    """Rename a job's old directory. Delete it unless the job wrote files, such as a model that took hours to train."""
    outdated = directory.rename(_add_unique_suffix(directory, "outdated"))
    if all(path.name in (RESULT_FILE, LOG_FILE) for path in outdated.iterdir()):
        shutil.rmtree(outdated, ignore_errors=True)
