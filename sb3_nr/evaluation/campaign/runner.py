"""Run the jobs of a campaign that have no reusable result, and show their progress."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import check_writable
from sb3_nr.evaluation.campaign.jobs import LOG_FILE, Failure, Job, Task, TaskFactory
from sb3_nr.evaluation.campaign.store import ResultStore
from sb3_nr.evaluation.campaign.workers import run_locally, run_on_ray

_LOG_INTERVAL_S = 30  # between progress lines, if standard error is not a terminal


@dataclass(frozen=True)
class Outcome:
    """The value or the error of a job."""

    job: Job
    directory: Path  # holds the files that the job wrote, and what it printed in `output.log`
    value: Any = None
    error: str | None = None
    bad_input: bool = False  # whether the error is an `InputError`
    reused: bool = False  # whether the value is a stored result

    def describe_failure(self) -> dict[str, Any]:
        """Return a failed job's entry for a report. Paths below the working directory are made relative."""
        prefix = os.getcwd() + os.sep
        return {
            "job": self.job.name,
            "error": str(self.error).replace(prefix, ""),
            "bad_input": self.bad_input,
            "log": str(self.directory / LOG_FILE).replace(prefix, ""),
        }


@dataclass(frozen=True)
class Campaign:
    """Runs jobs in worker processes with one thread each, and stores their results.

    A stored result is reused only if all of the job's inputs are declared and unchanged: see `Job`.

    :param output_directory: The results go into its subdirectory `jobs`.
    :param workers: Number of concurrent jobs. Default: one per core of this machine or of the cluster.
    :param ray_address: A Ray cluster to run on, which need not share a disk with this machine.
    :param progress: Whether to show progress on standard error.
    """

    output_directory: str | os.PathLike[str]
    workers: int | None = None
    ray_address: str | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers must be at least 1, not {self.workers}")
        if os.path.isfile(self.output_directory):
            raise InputError(f"{self.output_directory} is a file; the results need a directory")

    def run(self, jobs: Sequence[Job], description: str = "Running") -> list[Outcome]:
        """Run the jobs that have no reusable result. A job that fails raises no exception.

        :param jobs: The jobs, in the order in which to start them. Equal jobs run once.
        :param description: Label of the progress bar.
        :return: The outcome of each job.
        """
        check_writable(self.output_directory, is_directory=True)
        store = ResultStore(Path(self.output_directory))
        task_factory = TaskFactory()
        tasks = [task_factory.create_task(job) for job in jobs]
        pending = {task.directory_name: task for task in tasks if not store.restore_result(task)}
        failures = {}
        if pending:
            self._report_repeated_tasks(list(pending.values()), store, description)
            failures = self._run_tasks(list(pending.values()), store, description, len(tasks))

        outcomes = []
        for job, task in zip(jobs, tasks, strict=True):
            if failure := failures.get(task.directory_name):
                outcome = Outcome(job, store.get_last_attempt(task), error=failure.message, bad_input=failure.bad_input)
            else:
                reused = task.directory_name not in pending
                outcome = Outcome(job, store.get_directory(task), store.get_value(task), reused=reused)
            outcomes.append(outcome)
        return outcomes

    def _report_repeated_tasks(self, tasks: Sequence[Task], store: ResultStore, description: str) -> None:
        """Explain why finished jobs run again, if the cause is undeclared inputs."""
        count = sum(not task.is_reusable and store.get_directory(task).exists() for task in tasks)
        if count and self.progress:
            print(
                f"{description}: {count} finished job(s) run again, since your own code may read undeclared files. To "
                "reuse results, name each such file with --include and pass --inputs-declared "
                "(in Python, inputs_declared=True).",
                file=sys.stderr,
            )

    def _run_tasks(
        self, tasks: Sequence[Task], store: ResultStore, description: str, job_count: int
    ) -> dict[str, Failure]:
        """Run `tasks`, the pending ones among `job_count` jobs, and return the failures by directory name."""
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        if self.ray_address is None:
            events = run_locally(tasks, store.begin_attempt, self.workers)
        else:
            events = run_on_ray(tasks, store.begin_attempt, self.workers, self.ray_address)
        console = Console(stderr=True, quiet=not self.progress, markup=False, highlight=False, soft_wrap=True)
        columns = [
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        ]
        failures: dict[str, Failure] = {}
        done_count = job_count - len(tasks)
        last_log_time_s = time.monotonic()
        if done_count:
            console.print(f"{description}: {done_count} of {job_count} jobs are already done")
        with (
            Progress(*columns, console=console, redirect_stdout=False) as progress_bar,
            closing(store),
            closing(events),
        ):
            bar_id = progress_bar.add_task(description, total=job_count, completed=done_count)
            for event in events:
                if event is not None:
                    task, failure = event
                    store.end_attempt(task, succeeded=failure is None)
                    done_count += 1
                    if failure is not None:
                        failures[task.directory_name] = failure
                completed = done_count + store.sum_running_progress()
                status = f"{description}: {done_count} of {job_count} jobs"
                if failures:
                    status += f", {len(failures)} failed"
                hint = "" if completed else " (a first run compiles for some seconds)"
                progress_bar.update(bar_id, completed=completed, description=status + hint)
                if not console.is_terminal and time.monotonic() - last_log_time_s > _LOG_INTERVAL_S:
                    console.print(f"{status} ({completed / job_count:.0%})")
                    last_log_time_s = time.monotonic()
        return failures
